/* Builds a flat layout, one micro-batch at a time, from the largest samples down. */
#include "build.h"

#define ROOM_TO_GROW 1.3 /* a crowded micro-batch's memory over what its time needs, as packs are uneven */

/* Fills one micro-batch up to a target time. Returns the time that it really takes. */
static double build_micro_batch(Builder *builder, double target) {
    Search *search = builder->search;
    double seconds = 0;
    int crowding = builder->crowding; /* for seeds, which may recompute as much as the first */
    builder->gaps[0] = (Gap){0, search->ranks, target};
    builder->gap_count = 1;
    while (builder->gap_count && builder->queue.left) {
        Gap *gap = &builder->gaps[builder->gap_count - 1];
        gap->seconds = MAX(target, seconds);
        count_surplus(builder);
        int64_t memory = free_memory(search, &(Pack){0}, gap->width, crowding);
        double work = seconds ? gap->seconds * gap->width : INFINITY;
        Choice choice = {.score = INFINITY};
        int seed = seconds ? queue_find(&builder->queue, 0, memory, work) : queue_next(&builder->queue, 0);
        for (int misses = 0; seed < search->sample_count && misses < MISSES; misses++) {
            try_gap(builder, seed, builder->gap_count - 1, &choice);
            if (!seconds || (choice.score < INFINITY && choice.group.seconds <= 1.02 * gap->seconds)) break;
            choice.score = INFINITY;
            memory = search->samples[seed].memory;
            seed = queue_find(&builder->queue, seed + 1, memory - (memory >> (MISSES - misses)), work);
        }
        if (choice.score == INFINITY) {
            builder->gap_count--;
            continue;
        }
        commit_group(builder, seed, &choice);
        if (!seconds && choice.group.again) {
            int needed = recompute_needed(search, choice.group);
            crowding = MAX(crowding, needed);
        }
        seconds = MAX(seconds, choice.group.seconds);
    }
    return seconds;
}

/* The time of a micro-batch whose memory is full of the largest waiting samples. */
static double full_seconds(const Builder *builder) {
    const Search *search = builder->search;
    double capacity = (double)free_memory(search, &(Pack){0}, search->ranks, builder->crowding);
    double room = capacity, value = 0;
    for (int sample = queue_next(&builder->queue, 0); sample < search->sample_count && room > 0;) {
        const Sample *own = &search->samples[sample];
        value += own->value * MIN(room / (double)own->memory, 1.0);
        room -= (double)own->memory;
        sample = queue_next(&builder->queue, sample + 1);
    }
    return value / search->ranks * capacity / (capacity - MAX(room, 0.0));
}

typedef struct {
    double seconds;
    double placed, left; /* value per rank */
} Outcome;

/* Builds a micro-batch and takes it apart again. Building it once more gives the same. */
static Outcome rehearse(Builder *builder, double target) {
    Search *search = builder->search;
    int placed_count = builder->placed_count, group_count = builder->layout->group_count;
    uint64_t random = search->random;
    Outcome outcome = {.seconds = build_micro_batch(builder, target)};
    for (int k = placed_count; k < builder->placed_count; k++)
        outcome.placed += search->samples[builder->placed[k]].value / search->ranks;
    outcome.left = builder->queue.left ? builder->value_left / search->ranks : 0;
    undo_groups(builder, placed_count, group_count);
    search->random = random;
    return outcome;
}

/* The target near this one that loses the least time for the work that it places. */
static double efficient_target(Builder *builder, double target) {
    static const double scales[] = {1, 1.03, 1.08, 0.95, 1.16, 0.88};
    double good_enough = builder->search->problem.pipeline_stages > 1 ? 1.04 : 1.01;
    double best_ratio = INFINITY, best = target;
    for (int k = 0; k < 6 && best_ratio > good_enough; k++) {
        Outcome outcome = rehearse(builder, target * scales[k]);
        if (outcome.seconds < best_ratio * outcome.placed)
            best_ratio = outcome.seconds / outcome.placed, best = target * scales[k];
    }
    return best;
}

/* Raises the target until no sample is left, since a few strays make a poor micro-batch of their own. */
static double closing_target(Builder *builder, double target) {
    double best_seconds = INFINITY, best = target;
    for (int k = 0; k < 8; k++) {
        Outcome outcome = rehearse(builder, target);
        if (!outcome.placed) break;
        double more = outcome.seconds * outcome.left / outcome.placed;
        double strays = outcome.left ? 2 * more + 3 * builder->search->problem.seconds_per_micro_batch : 0;
        if (outcome.seconds + strays < best_seconds) best_seconds = outcome.seconds + strays, best = target;
        if (!outcome.left || outcome.seconds > best_seconds) break;
        target = MAX(target, outcome.seconds) * (1.005 + 0.01 * k) + MIN(more, outcome.seconds) / 2;
    }
    return best;
}

/* Values assume that a micro-batch's fixed cost is spread over full memory, or over the whole step. */
static double with_fixed_cost(const Builder *builder, double target, double full) {
    const Problem *p = &builder->search->problem;
    double spread = MIN(target / MIN(full, builder->step), 1.0);
    return (target + (1 - spread) * (p->seconds_per_micro_batch + p->seconds_per_hop)) * builder->recipe->stretch;
}

/* Off a ramp, micro-batches are nearly as long as memory allows, and come out even at the end. */
static double even_target(const Builder *builder, double left, double full) {
    const Search *search = builder->search;
    int built = builder->layout->phase_count;
    double count = ceil(MIN(left / (full * MIN(builder->recipe->size, 1.05)), search->sample_count) - 0.05);
    return left / (double)(round_up(built + (int64_t)MAX(count, 1.0), search->problem.micro_batch_multiple) - built);
}

/* The count under which memory holds this many times as much as now, or the most. */
static int recompute_to_grow(const Builder *builder, double times) {
    const Problem *p = &builder->search->problem;
    double saved = (1 - p->recomputed_memory_share) / (double)p->layers; /* of a row's memory, by each layer */
    return (int)MIN(ceil((1 - (1 - builder->crowding * saved) / times) / saved), (double)p->most_recompute);
}

/* The count for all groups of the next micro-batch. */
static int shared_recompute(const Builder *builder) {
    Search *search = builder->search;
    const Sample *largest = &search->samples[queue_next(&builder->queue, 0)];
    int unit = (int)MAX(search->problem.fixed_a2a, 1), reach = MAX(builder->recipe->reach, largest->min_degree);
    int degree = reach == 1 ? 1 : (int)MIN(round_up(reach, unit), search->ranks / unit * unit);
    Group group = empty_group(search, 0, 0, degree, NONE);
    pack_add(&group.pack, largest, degree, 1);
    int needed = recompute_needed(search, group);
    return MAX(needed, builder->crowding);
}

bool build_flat(Builder *builder) {
    Search *search = builder->search;
    Layout *layout = builder->layout;
    Ramp ramp = new_ramp(search, builder->recipe);
    int *place_of = NEW(search->scratch, int, search->sample_count), first_place = 0, end_place = 0;
    for (double on_ramp = 0; builder->queue.left; layout->phase_count++) {
        builder->crowding = builder->recipe->crowding;
        double left = MAX(builder->value_left / search->ranks, 0.0), full = full_seconds(builder), target;
        double shortest = search->samples[queue_next(&builder->queue, 0)].value / search->ranks;
        if (search->problem.pipeline_stages > 1 && !builder->recipe->level) {
            int in_wave = ramp.wave - layout->phase_count % ramp.wave;
            if (in_wave == ramp.wave) on_ramp = next_on_ramp(&ramp, left, shortest, full);
            target = left < 1.3 * in_wave * on_ramp ? left / in_wave : on_ramp;
        } else {
            target = even_target(builder, left, full);
        }
        if (ramp.descent && on_ramp > full) {
            builder->crowding = recompute_to_grow(builder, ROOM_TO_GROW * on_ramp / full);
            full = full_seconds(builder);
        }
        if (search->one_count) builder->recompute = builder->crowding = shared_recompute(builder);
        bool last = target > 0.9 * left;
        int placed_count = builder->placed_count;
        target = with_fixed_cost(builder, MAX(MIN(target, 1.05 * full), shortest), full);
        build_micro_batch(builder, last ? closing_target(builder, target) : efficient_target(builder, target));
        if (builder->placed_count == placed_count) return false;
        place_of[layout->phase_count] = ramp.early ? --first_place : end_place++;
    }
    for (Group *group = layout->groups; group < layout->groups + layout->group_count; group++)
        group->phase = place_of[group->phase] - first_place;
    reach_multiple(search, layout, ramp.wave > 1); /* halving a long one would shift the waves after it */
    return true;
}
