/* One degree and one a2a size for every group, packed by predicted time: the baseline at its best. */
#include "search.h"

typedef struct {
    int degree, replicas;
    int *members; /* samples by replica, then by falling memory */
    int *starts;  /* of each replica's members */
} Deal;

/* The shape of a replica, with this a2a size alone. */
static const Shape *fixed_shape(Search *search, int first, int degree, int a2a) {
    const Shape *open = shape_at(search, first, degree);
    Shape *shape = allocate(search->lasting, 1, sizeof(Shape) + 2 * sizeof(Cut));
    *shape = (Shape){.degree = degree, .share = open->share};
    for (int k = 0; k < open->cut_count; k++)
        if (open->cuts[k].a2a == a2a) shape->cuts[shape->cut_count++] = open->cuts[k];
    return shape;
}

/* Each sample, from the largest, goes to the replica with the least work so far. */
static Deal deal_samples(Search *search, int degree) {
    int replicas = search->ranks / degree, count = search->sample_count;
    Deal deal = {.degree = degree, .replicas = replicas};
    deal.members = NEW(search->scratch, int, count);
    deal.starts = NEW(search->scratch, int, replicas + 2);
    int *heap = NEW(search->scratch, int, replicas), *replica_of = NEW(search->scratch, int, count);
    double *busy = NEW(search->scratch, double, replicas);
    for (int replica = 0; replica < replicas; replica++) heap[replica] = replica;
    for (int sample = 0; sample < count; sample++) {
        int replica = replica_of[sample] = heap[0], place = 0;
        deal.starts[replica + 2]++;
        busy[replica] += search->samples[sample].value;
        for (int child = 1; child < replicas; place = child, child = 2 * child + 1) {
            child += child + 1 < replicas && busy[heap[child + 1]] < busy[heap[child]];
            if (busy[heap[child]] >= busy[replica]) break;
            heap[place] = heap[child];
        }
        heap[place] = replica;
    }
    for (int replica = 0; replica < replicas; replica++) deal.starts[replica + 2] += deal.starts[replica + 1];
    for (int sample = 0; sample < count; sample++) deal.members[deal.starts[replica_of[sample] + 1]++] = sample;
    return deal;
}

/* Adds the sample if it fits without recompute, and always to an empty group. */
static bool offer(Search *search, Layout *layout, int id, int sample) {
    Group *group = &layout->groups[id];
    Pack pack = group->pack;
    pack_add(&pack, &search->samples[sample], group->degree, 1);
    if (pack.count > 1 && !fits_without_recompute(search, &pack, group->degree)) return false;
    group->pack = pack;
    price(search, group);
    layout->group_of[sample] = id;
    return true;
}

static int open_group(Search *search, Layout *layout, int phase, int first, int degree) {
    layout->groups[layout->group_count] = empty_group(search, phase, first, degree, NONE);
    layout->phase_count = MAX(layout->phase_count, phase + 1);
    return layout->group_count++;
}

/* First-fit decreasing, up to `room` tokens a group: the fewest packs. */
static void pack_tightly(Search *search, Layout *layout, Queue *queue, int first, int degree, int64_t room) {
    int64_t spare = search->problem.max_tokens_per_rank * degree - room;
    for (int phase = 0; queue->left; phase++) {
        int id = open_group(search, layout, phase, first, degree);
        for (int place = queue_next(queue, 0); place < queue->count;) {
            bool taken = offer(search, layout, id, queue->members[place]);
            if (taken) queue_take(queue, place);
            int64_t memory = free_memory(search, &layout->groups[id].pack, degree, 0) - spare;
            place = queue_find(queue, taken ? place + 1 : queue_next_size(queue, place), memory, INFINITY);
        }
    }
}

/* Deals samples round the packs, so that each has long ones, whose attention hides the short ones' transfers. */
static void pack_evenly(Search *search, Layout *layout, Queue *queue, int first, int degree, int64_t room) {
    int64_t memory = 0, turn = 0;
    for (int place = 0; place < queue->count; place++) memory += search->samples[queue->members[place]].memory;
    int base = layout->group_count, count = (int)MIN((memory + room - 1) / room, queue->count);
    for (int phase = 0; phase < count; phase++) open_group(search, layout, phase, first, degree);
    for (int place = 0; place < queue->count; place++) {
        int sample = queue->members[place], tries = MIN(count, 64);
        while (tries && !offer(search, layout, base + (int)(turn++ % count), sample)) tries--;
        if (!tries) offer(search, layout, open_group(search, layout, count++, first, degree), sample);
    }
}

static void pack_replicas(Search *search, const Deal *deal, double fill, bool evenly, Layout *layout) {
    int64_t room = 1 + (int64_t)(fill * (double)(search->problem.max_tokens_per_rank * deal->degree - 1));
    layout->group_count = layout->phase_count = 0;
    for (int replica = 0; replica < deal->replicas; replica++) {
        Block *mark = search->scratch->newest;
        int count = deal->starts[replica + 1] - deal->starts[replica];
        Queue queue = new_queue(search, deal->members + deal->starts[replica], count);
        (evenly ? pack_evenly : pack_tightly)(search, layout, &queue, replica * deal->degree, deal->degree, room);
        release(search->scratch, mark);
    }
    reach_multiple(search, layout, false);
}

static void try_a2a_sizes(Search *search, int degree, Layout *trial, Layout *best) {
    const Shape *open = shape_at(search, 0, degree);
    for (const Cut *cut = open->cuts; cut < open->cuts + open->cut_count; cut++) {
        if (cut->one_exchange) continue;
        const Shape *shape = NULL;
        double busy = 0;
        for (Group *group = trial->groups; group < trial->groups + trial->group_count; group++) {
            if (!shape || group->first != group[-1].first) shape = fixed_shape(search, group->first, degree, cut->a2a);
            group->shape = shape;
            group->recompute = NONE;
            price(search, group);
            busy += group->seconds;
        }
        double least = busy / (search->ranks / degree) / (double)search->problem.pipeline_stages;
        if (least == INFINITY || least > best->seconds) continue;
        agree_on_recompute(search, trial);
        trial->seconds = step_seconds(search, trial);
        if (trial->seconds < best->seconds) copy_layout(search, best, trial);
    }
}

static bool holds_all(Search *search, int degree) {
    for (const Sample *sample = search->samples; sample < search->samples + search->sample_count; sample++) {
        Group group = empty_group(search, 0, 0, degree, NONE);
        pack_add(&group.pack, sample, degree, 1);
        if (!price(search, &group).cut) return false;
    }
    return true;
}

/* Replaces `best` with any static layout that is faster. */
void try_static_layouts(Search *search, Layout *best, bool only_given_degree) {
    const Problem *p = &search->problem;
    int unit = (int)MAX(p->fixed_a2a, 1), widest = search->ranks / unit * unit;
    for (int degree = 1; degree <= widest; degree++) {
        bool usual = (search->ranks % degree == 0 || degree == widest) && !(only_given_degree && p->static_degree);
        if (!(usual || degree == p->static_degree) || !shape_at(search, 0, degree) || !holds_all(search, degree))
            continue;
        Block *mark = search->scratch->newest;
        Layout trial = new_layout(search);
        Deal deal = deal_samples(search, degree);
        /* Smaller micro-batches shorten the pipeline's bubble, and even out ranks that run in step. */
        static const double fills[] = {1, 0.75, 0.5, 0.35, 0.25, 0.125};
        for (int k = 0; k < (search->flat ? 12 : 2); k++) {
            pack_replicas(search, &deal, fills[k / 2], k % 2, &trial);
            try_a2a_sizes(search, degree, &trial, best);
        }
        release(search->scratch, mark);
    }
}
