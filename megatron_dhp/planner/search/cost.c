/* The cost model of timing.py and memory.py, in a form that takes a few nanoseconds. */
#include <stdlib.h>

#include "search.h"

static bool degree_allowed(const Search *search, int degree) {
    return degree == 1 || !search->problem.fixed_a2a || degree % search->problem.fixed_a2a == 0;
}

static const Shape *new_shape(Search *search, int degree, bool ring_local, int local_a2a) {
    const Problem *p = &search->problem;
    double near = p->bytes_per_second_within_node, far = p->bytes_per_second_between_nodes;
    Shape *shape = allocate(search->lasting, 1, sizeof(Shape) + (size_t)search->a2a_count * sizeof(Cut));
    shape->degree = degree;
    shape->share = 1.0 / degree;
    for (int k = 0; k < (degree == 1 ? 1 : search->a2a_count); k++) {
        int a2a = degree == 1 ? 1 : search->a2a_sizes[k], ring = degree / a2a;
        if (degree % a2a) continue;
        shape->cuts[shape->cut_count++] = (Cut){
            .a2a = a2a,
            .hops = ring - 1,
            .latency = (ring - 1 + (a2a > 1)) * p->seconds_per_hop,
            .exchange_per_row = p->a2a_bytes_per_token * (1 - 1.0 / a2a) / (local_a2a % a2a ? far : near),
            .transfer_per_row = p->ring_bytes_per_token / (ring_local ? near : far),
            .hiding = p->ring_overlap / ring,
        };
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

int64_t free_memory(const Search *search, const Pack *pack, int degree) {
    const Problem *p = &search->problem;
    return (p->max_tokens_per_rank - pack->rows) * degree - pack->charge;
}

static inline bool fits(const Problem *p, const Pack *pack, int64_t rows, int degree) {
    return (p->max_tokens_per_rank - rows) * degree >= pack->charge;
}

static inline double compute_seconds(const Problem *p, const Shape *shape, const Pack *pack, double rows) {
    double encoded = (double)pack->patches * shape->share;
    if (p->patches_per_frame > 0 && shape->degree > 1) {
        double frames = ceil((double)pack->patches / shape->degree / p->patches_per_frame);
        encoded = MIN((double)pack->patches, frames * p->patches_per_frame);
    }
    return p->seconds_per_micro_batch + (double)pack->count * p->seconds_per_sample + rows * p->seconds_per_token +
           (double)pack->vision * p->seconds_per_vision_token * shape->share + encoded * p->seconds_per_patch;
}

static inline double attention_seconds(const Problem *p, const Shape *shape, const Pack *pack) {
    return pack->squares * p->seconds_per_token_squared * shape->share;
}

static inline double link_seconds(const Cut *cut, double rows, double attention) {
    double exposed = rows * cut->transfer_per_row - attention * cut->hiding;
    return cut->latency + rows * cut->exchange_per_row + cut->hops * MAX(exposed, 0.0);
}

double cut_seconds(const Search *search, const Shape *shape, const Pack *pack, const Cut *cut) {
    const Problem *p = &search->problem;
    double rows = (double)round_up(pack->rows, p->pack_multiple), attention = attention_seconds(p, shape, pack);
    return compute_seconds(p, shape, pack, rows) + attention + link_seconds(cut, rows, attention);
}

double pack_seconds(const Search *search, const Shape *shape, const Pack *pack) {
    const Problem *p = &search->problem;
    if (!pack->count) return 0;
    int64_t rows = round_up(pack->rows, p->pack_multiple);
    if (!fits(p, pack, rows, shape->degree)) return INFINITY;
    double attention = attention_seconds(p, shape, pack), links = INFINITY;
    for (int k = 0; k < shape->cut_count; k++) {
        double seconds = link_seconds(&shape->cuts[k], (double)rows, attention);
        links = MIN(links, seconds);
    }
    return compute_seconds(p, shape, pack, (double)rows) + attention + links;
}

int best_a2a(const Search *search, const Shape *shape, const Pack *pack) {
    const Cut *best = shape->cuts;
    for (const Cut *cut = best + 1; cut < shape->cuts + shape->cut_count; cut++)
        if (cut_seconds(search, shape, pack, cut) < cut_seconds(search, shape, pack, best)) best = cut;
    return best->a2a;
}

/* The caller has checked that some degree holds the sample. */
static int min_degree(const Search *search, const Sample *sample) {
    const Problem *p = &search->problem;
    int degree = (int)MIN((sample->memory - 1) / p->max_tokens_per_rank + 1, search->ranks);
    for (; degree < search->ranks; degree++) {
        Pack pack = {0};
        pack_add(&pack, sample, degree, 1);
        if (degree_allowed(search, degree) && fits(p, &pack, round_up(pack.rows, p->pack_multiple), degree)) break;
    }
    return degree;
}

/* What a sample costs among others like it, in a group that is as full as memory or the step's length allows. */
static double value_of(Search *search, const Sample *sample) {
    const Problem *p = &search->problem;
    double step = search->total_work / search->ranks, best = INFINITY;
    int lowest = (int)MIN(MAX(sample->min_degree, sample->work / step), search->ranks);
    for (int grain = 1, previous = 0; grain <= 2 * search->node_size; grain *= 2) {
        int64_t unit = MAX(p->fixed_a2a, 1);
        int degree = lowest == 1 ? 1 : (int)MIN(round_up(lowest, grain * unit), search->ranks / unit * unit);
        if (degree == previous) continue;
        previous = degree;
        const Shape *shape = shape_at(search, 0, degree);
        Pack pack = {0};
        pack_add(&pack, sample, degree, 1);
        double part = MAX((double)sample->memory / (double)p->max_tokens_per_rank, sample->work / step) / degree;
        for (const Cut *cut = shape->cuts; cut < shape->cuts + shape->cut_count; cut++) {
            double shared = (1 - MIN(part, 1.0)) * (p->seconds_per_micro_batch + cut->latency);
            double value = degree * (cut_seconds(search, shape, &pack, cut) - shared);
            best = MIN(best, value);
        }
    }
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

void prepare(Search *search, const int64_t *node_of, const int64_t *sizes) {
    const Problem *p = &search->problem;
    prepare_pool(search, node_of);
    search->flat = p->lock_step || p->pipeline_stages > 1 || p->micro_batch_multiple > 1;
    search->samples = NEW(search->lasting, Sample, search->sample_count);
    for (int id = 0; id < search->sample_count; id++) {
        Sample *sample = &search->samples[id];
        const int64_t *size = sizes + 3 * (size_t)id;
        *sample = (Sample){.id = id, .tokens = size[0], .vision = size[1], .patches = size[2]};
        sample->charge = (int64_t)ceil(p->tokens_per_patch * (double)sample->patches);
        sample->memory = sample->tokens + sample->charge;
        sample->min_degree = min_degree(search, sample);
        double tokens = (double)sample->tokens;
        double work = tokens * (p->seconds_per_token + tokens * p->seconds_per_token_squared) + p->seconds_per_sample +
                      (double)sample->vision * p->seconds_per_vision_token +
                      (double)sample->patches * p->seconds_per_patch;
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
                     sample[1].charge == sample->charge;
        sample->next_size = alike ? sample[1].next_size : next;
    }
}
