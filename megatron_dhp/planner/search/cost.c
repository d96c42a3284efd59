/* The cost model of timing.py and load.py, in a form that takes a few nanoseconds. */
#include <stdlib.h>

#include "search.h"

static bool degree_allowed(const Search *search, int degree) {
    return degree == 1 || !search->problem.fixed_a2a || degree % search->problem.fixed_a2a == 0;
}

/* The same ring as one exchange. All blocks travel behind the rank's own, and their gradients return after it. */
static Cut as_one_exchange(const Problem *p, Cut cut, double a2a_per_row) {
    double transfer = cut.hops * cut.transfer_per_row;
    cut.one_exchange = true;
    cut.latency = (1 + (cut.a2a > 1)) * p->seconds_per_hop;
    cut.exposed_per_row = a2a_per_row + p->exchange_seconds_per_token + transfer / 3;
    cut.transfer_per_row = transfer * 2 / 3;
    cut.keys_per_row = (cut.hops + 1) * p->exchange_tokens_per_key;
    cut.hops = 1;
    return cut;
}

static const Shape *new_shape(Search *search, int degree, bool ring_local, int local_a2a) {
    const Problem *p = &search->problem;
    double near = p->bytes_per_second_within_node, far = p->bytes_per_second_between_nodes;
    Shape *shape = allocate(search->lasting, 1, sizeof(Shape) + 2 * (size_t)search->a2a_count * sizeof(Cut));
    shape->degree = degree;
    shape->share = 1.0 / degree;
    for (int k = 0; k < (degree == 1 ? 1 : search->a2a_count); k++) {
        int a2a = degree == 1 ? 1 : search->a2a_sizes[k], ring = degree / a2a;
        if (degree % a2a) continue;
        double a2a_per_row = p->a2a_bytes_per_token * (1 - 1.0 / a2a) / (local_a2a % a2a ? far : near) +
                             (a2a > 1) * p->a2a_seconds_per_token + (degree > 1) * p->seconds_per_token_in_group;
        Cut cut = shape->cuts[shape->cut_count++] = (Cut){
            .a2a = a2a,
            .latency = (ring - 1 + (a2a > 1)) * p->seconds_per_hop,
            .exposed_per_row = a2a_per_row + (ring - 1) * p->ring_seconds_per_token,
            .per_sample = (degree > 1) * p->state_bytes_per_sample / (ring_local ? near : far),
            .per_halo_row = (ring > 1) * p->halo_bytes_per_token / a2a / (ring_local ? near : far),
            .hops = ring - 1,
            .transfer_per_row = p->ring_bytes_per_token / (ring_local ? near : far),
            .hiding = p->ring_overlap / ring,
            .saving = 1 - (a2a > 1 ? p->recomputed_memory_share_with_a2a : p->recomputed_memory_share),
        };
        if (ring > 2 && ring_local && p->exchange_tokens_per_key >= 0)
            shape->cuts[shape->cut_count++] = as_one_exchange(p, cut, a2a_per_row);
    }
    return shape;
}

static int common_divisor(int a, int b) { return b ? common_divisor(b, a % b) : a; }

const Shape *shape_at(Search *search, int first, int degree) {
    if (!degree_allowed(search, degree)) return NULL;
    /* An a2a set stays within a node if its size divides the offset of every node boundary. */
    int local_a2a = 0;
    for (int end = search->node_end[first]; end < first + degree && local_a2a != 1; end = search->node_end[end])
        local_a2a = common_divisor(end - first, local_a2a);
    const Shape **slot = &search->shapes[(size_t)degree * (size_t)(search->node_size + 1) + (size_t)local_a2a];
    if (!*slot) *slot = new_shape(search, degree, local_a2a == 0, local_a2a);
    return *slot;
}

static inline double kept_per_row(const Problem *p, double saving, int recompute) {
    return recompute ? 1 - (double)recompute / (double)p->layers * saving : 1;
}

int64_t free_memory(const Search *search, const Pack *pack, int degree, int recompute) {
    const Problem *p = &search->problem;
    int64_t next_states = (degree > 1) * (int64_t)p->tokens_per_sample_in_group;
    int64_t room = (p->max_tokens_per_rank - next_states) * degree - pack->charge;
    if (recompute > 0 && room > 0)
        room = (int64_t)MIN((double)room / kept_per_row(p, 1 - p->recomputed_memory_share, recompute), 0x1p60);
    return room - pack->rows * degree;
}

int degree_under(const Search *search, const Sample *sample, int recompute) {
    const Problem *p = &search->problem;
    double kept = kept_per_row(p, 1 - p->recomputed_memory_share, MAX(recompute, 0));
    int64_t memory = (int64_t)((double)sample->tokens * kept) + sample->charge;
    return (int)MIN(MAX(memory - 1, 0) / p->max_tokens_per_rank + 1, search->ranks);
}

bool fits_without_recompute(const Search *search, const Pack *pack, int degree) {
    const Problem *p = &search->problem;
    return (p->max_tokens_per_rank - round_up(pack->rows, p->pack_multiple)) * degree >= pack->charge;
}

/* What a rank's rows may take of its budget. */
static inline double room_for_rows(const Problem *p, const Pack *pack, int degree) {
    return (double)(p->max_tokens_per_rank - (pack->charge ? (pack->charge + degree - 1) / degree : 0));
}

/* Rounds exactly as Problem.load does. */
static inline bool fits(const Problem *p, const Cut *cut, double rows, double room, int recompute) {
    return rows * (kept_per_row(p, cut->saving, recompute) + cut->keys_per_row) <= room;
}

/* NONE if no count is enough. */
static inline int least_recompute(const Problem *p, const Cut *cut, double rows, double room) {
    if (fits(p, cut, rows, room, 0)) return 0;
    if (!p->most_recompute || !fits(p, cut, rows, room, (int)p->most_recompute)) return NONE;
    double layers = (double)p->layers, needed = (1 + cut->keys_per_row - room / rows) * layers / cut->saving;
    int recompute = (int)MIN(needed + (1 - 1e-6), layers);
    while (!fits(p, cut, rows, room, recompute)) recompute++;
    return recompute;
}

static inline double encoded_patches(const Problem *p, const Shape *shape, const Pack *pack) {
    if (p->patches_per_frame == 0 || shape->degree == 1) return (double)pack->patches * shape->share;
    double frames = ceil((double)pack->patches / shape->degree / p->patches_per_frame);
    return MIN((double)pack->patches, frames * p->patches_per_frame);
}

static inline double head_seconds(const Problem *p, const Shape *shape, const Pack *pack) {
    return (double)pack->supervised * p->seconds_per_supervised_token * shape->share;
}

static inline double compute_seconds(const Problem *p, const Shape *shape, const Pack *pack, double rows) {
    return p->seconds_per_micro_batch + (double)pack->pieces * p->seconds_per_sample + rows * p->seconds_per_token +
           (double)pack->vision * p->seconds_per_vision_token * shape->share +
           encoded_patches(p, shape, pack) * p->seconds_per_patch + head_seconds(p, shape, pack) +
           pack->windows * p->seconds_per_windowed_square * shape->share;
}

static inline double attention_seconds(const Problem *p, const Shape *shape, const Pack *pack) {
    return pack->squares * p->seconds_per_token_squared * shape->share;
}

static inline double link_seconds(const Cut *cut, const Pack *pack, double rows, double attention) {
    double exposed = rows * cut->transfer_per_row - attention * cut->hiding;
    double linear = (double)pack->pieces * cut->per_sample + (double)pack->halo * cut->per_halo_row;
    return cut->latency + linear + rows * cut->exposed_per_row + cut->hops * MAX(exposed, 0.0);
}

static inline double again_seconds(const Problem *p, double rows, int recompute) {
    return recompute ? rows * p->recompute_seconds_per_token * recompute / (double)p->layers : 0;
}

Setting price(const Search *search, Group *group) {
    const Problem *p = &search->problem;
    const Shape *shape = group->shape;
    const Pack *pack = &group->pack;
    Setting best = {NULL, 0};
    group->seconds = group->again = 0;
    if (!pack->count) return best;
    double rows = (double)round_up(pack->rows, p->pack_multiple), room = room_for_rows(p, pack, shape->degree);
    double attention = attention_seconds(p, shape, pack), least = INFINITY;
    for (const Cut *cut = shape->cuts; cut < shape->cuts + shape->cut_count; cut++) {
        double seconds = link_seconds(cut, pack, rows, attention);
        if (seconds >= least) continue;
        int recompute = group->recompute == NONE ? least_recompute(p, cut, rows, room) : group->recompute;
        if (recompute == NONE || (group->recompute != NONE && !fits(p, cut, rows, room, recompute))) continue;
        double again = again_seconds(p, rows, recompute);
        if (seconds + again < least) least = seconds + again, group->again = again, best = (Setting){cut, recompute};
    }
    group->seconds = best.cut ? compute_seconds(p, shape, pack, rows) + attention + least : INFINITY;
    return best;
}

int recompute_needed(const Search *search, Group group) {
    const Problem *p = &search->problem;
    const Cut *cut = price(search, &group).cut;
    double rows = (double)round_up(group.pack.rows, p->pack_multiple);
    return cut ? least_recompute(p, cut, rows, room_for_rows(p, &group.pack, group.degree)) : (int)p->most_recompute;
}

Parts parts_of(const Search *search, const Group *group) {
    const Problem *p = &search->problem;
    Parts parts = {.seconds = group->seconds, .again = group->again};
    if (!p->stage_layers) return parts;
    parts.encoder = (double)group->pack.vision * p->seconds_per_vision_token * group->shape->share +
                    encoded_patches(p, group->shape, &group->pack) * p->seconds_per_patch;
    parts.head = head_seconds(p, group->shape, &group->pack);
    return parts;
}

/* The caller has checked that some degree holds the sample. */
static int min_degree(const Search *search, const Sample *sample) {
    const Problem *p = &search->problem;
    int most = (int)p->most_recompute, degree = degree_under(search, sample, most);
    for (; degree < search->ranks; degree++) {
        if (!degree_allowed(search, degree)) continue;
        bool with_a2a = degree > 1 && p->fixed_a2a > 1;
        Cut leanest = {.saving = 1 - (with_a2a ? p->recomputed_memory_share_with_a2a : p->recomputed_memory_share)};
        Pack pack = {0};
        pack_add(&pack, sample, degree, 1);
        if (fits(p, &leanest, (double)round_up(pack.rows, p->pack_multiple), room_for_rows(p, &pack, degree), most))
            break;
    }
    return degree;
}

/* What a sample costs on this many ranks among others like it, in a group that is as full as memory or the step's
 * length allows. */
static double value_on(Search *search, const Sample *sample, int degree) {
    const Problem *p = &search->problem;
    const Shape *shape = shape_at(search, 0, degree);
    Pack pack = {0};
    pack_add(&pack, sample, degree, 1);
    double step = search->total_work / search->ranks, best = INFINITY;
    double rows = (double)round_up(pack.rows, p->pack_multiple), attention = attention_seconds(p, shape, &pack);
    double part = MAX((double)sample->memory / (double)p->max_tokens_per_rank, sample->work / step) / degree;
    for (const Cut *cut = shape->cuts; cut < shape->cuts + shape->cut_count; cut++) {
        int recompute = least_recompute(p, cut, rows, room_for_rows(p, &pack, degree));
        if (recompute == NONE && (p->most_recompute || cut->one_exchange)) continue;
        double seconds = compute_seconds(p, shape, &pack, rows) + attention + link_seconds(cut, &pack, rows, attention);
        double shared = (1 - MIN(part, 1.0)) * (p->seconds_per_micro_batch + cut->latency);
        best = MIN(best, degree * (seconds + again_seconds(p, rows, MAX(recompute, 0)) - shared));
    }
    return best;
}

/* The best of `lowest` and the ever rounder degrees above it. */
static double value_from(Search *search, const Sample *sample, int lowest) {
    int64_t unit = MAX(search->problem.fixed_a2a, 1);
    double best = INFINITY;
    for (int grain = 1, previous = 0; grain <= 2 * search->node_size; grain *= 2) {
        int degree = lowest == 1 ? 1 : (int)MIN(round_up(lowest, grain * unit), search->ranks / unit * unit);
        if (degree == previous) continue;
        double value = value_on(search, sample, previous = degree);
        best = MIN(best, value);
    }
    return best;
}

static double value_of(Search *search, const Sample *sample) {
    double step = search->total_work / search->ranks;
    int lowest = (int)MIN(MAX(sample->min_degree, sample->work / step), search->ranks);
    int plain = degree_under(search, sample, 0);
    double best = value_from(search, sample, lowest);
    if (plain > lowest) {
        double wider = value_from(search, sample, plain), between = value_from(search, sample, MAX(lowest, plain / 2));
        best = MIN(best, MIN(wider, between));
    }
    if (best == INFINITY) best = value_on(search, sample, sample->min_degree);
    return MAX(best, sample->work);
}

static int by_falling_memory(const void *left, const void *right) {
    const Sample *a = left, *b = right;
    if (a->memory != b->memory) return a->memory > b->memory ? -1 : 1;
    if (a->work != b->work) return a->work > b->work ? -1 : 1;
    return a->id - b->id;
}

static void prepare_pool(Search *search, const int64_t *node_of) {
    const Problem *p = &search->problem;
    int ranks = search->ranks;
    search->node_end = NEW(search->lasting, int, ranks);
    for (int rank = ranks - 1; rank >= 0; rank--) {
        bool last = rank == ranks - 1 || node_of[rank] != node_of[rank + 1];
        search->node_end[rank] = last ? rank + 1 : search->node_end[rank + 1];
        search->node_size = MAX(search->node_size, search->node_end[rank] - rank);
    }
    /* One node has no boundaries to align to. */
    if (search->node_size == ranks) search->node_size = MIN(ranks, 8);
    search->shapes = NEW(search->lasting, const Shape *, (size_t)(ranks + 1) * (size_t)(search->node_size + 1));
    search->a2a_sizes = NEW(search->lasting, int, ranks);
    for (int a2a = 1; a2a <= ranks; a2a++)
        if (p->fixed_a2a ? a2a == p->fixed_a2a : p->kv_heads % a2a == 0 && (!p->max_a2a || a2a <= p->max_a2a))
            search->a2a_sizes[search->a2a_count++] = a2a;
}

void prepare(Search *search, const int64_t *node_of, const int64_t *sizes, const double *density) {
    const Problem *p = &search->problem;
    prepare_pool(search, node_of);
    search->flat = p->lock_step || p->pipeline_stages > 1 || p->micro_batch_multiple > 1;
    search->one_count = p->lock_step && p->most_recompute;
    search->samples = NEW(search->lasting, Sample, search->sample_count);
    for (int id = 0; id < search->sample_count; id++) {
        Sample *sample = &search->samples[id];
        const int64_t *size = sizes + 5 * (size_t)id;
        *sample = (Sample){.id = id, .tokens = size[0], .vision = size[1], .patches = size[2], .supervised = size[3]};
        sample->pieces = size[4];
        sample->density = density[id];
        sample->charge = (int64_t)ceil(p->tokens_per_patch * (double)sample->patches) +
                         2 * (sample->pieces - 1) * (p->tokens_per_patch > 0);
        sample->memory = sample->tokens + sample->charge;
        double tokens = (double)sample->tokens, pieces = (double)sample->pieces;
        double seen = MIN(tokens, pieces * p->window_tokens);
        sample->states = sample->pieces * (int64_t)p->tokens_per_sample_in_group;
        sample->halo = (int64_t)MIN(tokens, 2 * pieces * p->window_tokens);
        sample->windows = ceil(seen * (2 * tokens - seen) / pieces);
        sample->min_degree = min_degree(search, sample);
        double work = tokens * (p->seconds_per_token + tokens * sample->density * p->seconds_per_token_squared) +
                      pieces * p->seconds_per_sample + (double)sample->vision * p->seconds_per_vision_token +
                      (double)sample->patches * p->seconds_per_patch +
                      (double)sample->supervised * p->seconds_per_supervised_token +
                      sample->windows * p->seconds_per_windowed_square;
        sample->work = MAX(work, 1e-18 * tokens); /* work is a divisor, and every cost may be zero */
        search->total_work += sample->work;
    }
    qsort(search->samples, (size_t)search->sample_count, sizeof(Sample), by_falling_memory);
    for (Sample *sample = search->samples; sample < search->samples + search->sample_count; sample++) {
        sample->value = value_of(search, sample);
        search->total_value += sample->value;
    }
    for (int next = search->sample_count; next > 0; next--) {
        Sample *sample = &search->samples[next - 1];
        bool alike = next < search->sample_count && sample[1].tokens == sample->tokens &&
                     sample[1].charge == sample->charge && sample[1].pieces == sample->pieces;
        sample->next_size = alike ? sample[1].next_size : next;
    }
}
