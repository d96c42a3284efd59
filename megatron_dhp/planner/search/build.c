/* Builds a layout greedily. The largest waiting sample opens a group, and smaller ones fill it up to a target time. */
#include "build.h"

#define GAPS_TRIED 3 /* for each group */

static int ranks_needed(const Sample *sample, double seconds, int limit) {
    double wanted = seconds > 0 ? ceil(sample->value / seconds) : limit;
    return MAX(sample->min_degree, (int)MIN(wanted, limit));
}

static void account(Builder *builder, int sample, int sign) {
    const Sample *own = &builder->search->samples[sample];
    int needed = ranks_needed(own, builder->step, builder->search->ranks);
    if (needed <= NARROW) builder->supply[needed] += sign * own->value;
    builder->value_left += sign * own->value;
}

static void place(Builder *builder, int sample) {
    queue_take(&builder->queue, sample);
    account(builder, sample, -1);
    builder->placed[builder->placed_count++] = sample;
    builder->layout->group_of[sample] = builder->layout->group_count;
}

void undo_groups(Builder *builder, int placed_count, int group_count) {
    while (builder->placed_count > placed_count) {
        int sample = builder->placed[--builder->placed_count];
        queue_return(&builder->queue, sample);
        account(builder, sample, 1);
    }
    builder->layout->group_count = group_count;
}

/* Packs `seed` and the largest smaller samples that fit the time. Returns their value. */
static double fill(Builder *builder, Group *group, int seed, double seconds, bool commit) {
    Search *search = builder->search;
    double value = 0;
    group->pack = (Pack){0};
    group->seconds = 0;
    for (int sample = seed, misses = 0; sample < search->sample_count && misses < MISSES;) {
        const Sample *own = &search->samples[sample];
        Group fuller = *group;
        pack_add(&fuller.pack, own, group->degree, 1);
        price(search, &fuller);
        double longer = fuller.seconds;
        /* Time left in a flat layout is lost, so there any sample is welcome. */
        bool suits = builder->recipe->flat ||
                     (longer - group->seconds) * group->degree <= own->value * (1 + builder->recipe->tolerance);
        int64_t memory = INT64_MAX;
        if (sample == seed || (longer <= seconds && suits)) {
            *group = fuller;
            value += own->value;
            if (commit) place(builder, sample);
        } else {
            memory = own->memory - (own->memory >> (MISSES - misses++));
        }
        search->effort += 45;
        if (group->seconds == INFINITY) break;
        memory = MIN(memory, free_memory(search, &group->pack, group->degree, builder->crowding));
        sample = queue_find(&builder->queue, sample + 1, memory, (seconds - group->seconds) * group->degree);
    }
    return value;
}

void count_surplus(Builder *builder) {
    int widest = MIN(NARROW, builder->search->ranks);
    for (int width = 1; width <= widest; width++) builder->surplus[width] = builder->supply[width];
    for (const Gap *gap = builder->gaps; gap < builder->gaps + builder->gap_count; gap++)
        if (gap->width <= widest && gap->seconds > 0) builder->surplus[gap->width] -= gap->width * gap->seconds;
    for (int width = 2; width <= widest; width++) builder->surplus[width] += builder->surplus[width - 1];
    builder->search->effort += 100 + 6.0 * builder->gap_count;
}

/* The rank-seconds of a new gap that no waiting sample will use. */
static double stranded(const Builder *builder, int width, double seconds) {
    if (width == 0 || width > NARROW || seconds <= 0) return 0;
    const Sample *smallest = &builder->search->samples[queue_last(&builder->queue)];
    double room = width * seconds, usable = smallest->value <= room ? builder->surplus[width] : 0;
    return room - MIN(MAX(usable, 0.0), room);
}

static void try_group(Builder *builder, int seed, int gap_index, int first, int degree, Choice *best) {
    Search *search = builder->search;
    const Recipe *recipe = builder->recipe;
    const Gap *gap = &builder->gaps[gap_index];
    Group group = empty_group(search, builder->layout->phase_count, first, degree, builder->recompute);
    if (!group.shape) return;
    double value = fill(builder, &group, seed, gap->seconds, false);
    if (group.seconds == INFINITY) return;
    double late = MAX(group.seconds - gap->seconds, 0.0), height = MAX(gap->seconds, group.seconds);
    int before = first - gap->first, after = gap->width - before - degree;
    double lost = stranded(builder, before, height) + stranded(builder, after, height);
    double score = degree * (recipe->flat ? height : group.seconds) / value + lost / (degree * height);
    score += late * (recipe->flat ? 4.0 * search->ranks / degree / height : 1 / builder->step);
    score += recipe->noise * random_share(search);
    if (score < best->score) *best = (Choice){group, gap_index, value, score};
}

/* Tries the gap's two ends and its first node boundary, where they differ in the links that the group would use. */
static void try_degree(Builder *builder, int seed, int gap_index, int degree, Choice *best) {
    Search *search = builder->search;
    const Gap *gap = &builder->gaps[gap_index];
    int first = gap->first, last = first + gap->width - degree, boundary = search->node_end[first];
    try_group(builder, seed, gap_index, first, degree, best);
    if (first == last || first + degree <= boundary) return;
    const Shape *at_first = shape_at(search, first, degree), *at_last = shape_at(search, last, degree);
    if (at_last != at_first) try_group(builder, seed, gap_index, last, degree, best);
    if (boundary < last && shape_at(search, boundary, degree) != at_first)
        try_group(builder, seed, gap_index, boundary, degree, best);
}

static int next_degree(const Builder *builder, int degree) {
    int unit = builder->recipe->unit, fixed = (int)MAX(builder->search->problem.fixed_a2a, 1);
    while (degree > 1 && ((degree < unit ? unit % degree : degree % unit) || degree % fixed)) degree++;
    return degree;
}

/* Tries a few degrees from `lowest` up, below `widest`. Returns the next, or 0 if no other can be better. */
static int try_degrees(Builder *builder, int seed, int gap_index, int lowest, int widest, Choice *best) {
    const Search *search = builder->search;
    int degree = next_degree(builder, lowest);
    for (int tried = 0; tried < 6 && degree < widest; tried++) {
        try_degree(builder, seed, gap_index, degree, best);
        bool on_time = best->score < INFINITY && best->group.seconds <= builder->gaps[best->gap].seconds;
        if (degree == 1 && on_time && !builder->recipe->flat && !best->group.again) return 0;
        /* Ever rounder degrees: they allow larger a2a sets, and line up with nodes. */
        int grain = tried < 2 ? 1 : MIN(1 << (tried - 1), search->node_size);
        degree = next_degree(builder, (int)round_up(degree + 1, grain));
    }
    return degree;
}

void try_gap(Builder *builder, int seed, int gap_index, Choice *best) {
    const Search *search = builder->search;
    const Sample *own = &search->samples[seed];
    const Gap *gap = &builder->gaps[gap_index];
    int fixed = (int)MAX(search->problem.fixed_a2a, 1), widest = MAX(gap->width / fixed * fixed, 1);
    int lowest = ranks_needed(own, gap->seconds, widest), roomy = degree_under(search, own, builder->recompute);
    if (search->one_count) lowest = MAX(lowest, roomy);
    int next = try_degrees(builder, seed, gap_index, lowest, widest, best);
    if (next && next < roomy) next = try_degrees(builder, seed, gap_index, roomy, widest, best);
    if (next && (next >= widest || best->score == INFINITY)) try_degree(builder, seed, gap_index, widest, best);
    /* Groups that exchange heads keep more, so under a fixed a2a size one rank may hold what several do not. */
    if (best->score == INFINITY && search->problem.most_recompute && own->min_degree == 1)
        try_degree(builder, seed, gap_index, 1, best);
}

void commit_group(Builder *builder, int seed, Choice *choice) {
    Gap *gap = &builder->gaps[choice->gap], old = *gap;
    Group *group = &choice->group;
    fill(builder, group, seed, old.seconds, true);
    builder->layout->groups[builder->layout->group_count++] = *group;
    int end = group->first + group->degree;
    if (builder->recipe->flat)
        *gap = builder->gaps[--builder->gap_count];
    else
        *gap = (Gap){group->first, group->degree, old.seconds - group->seconds};
    if (group->first > old.first)
        builder->gaps[builder->gap_count++] = (Gap){old.first, group->first - old.first, old.seconds};
    if (end < old.first + old.width)
        builder->gaps[builder->gap_count++] = (Gap){end, old.first + old.width - end, old.seconds};
}

/* The narrowest gaps that hold the seed in time, each of another width, and the gap where it would end soonest. */
static Choice choose_among_gaps(Builder *builder, int seed) {
    const Sample *own = &builder->search->samples[seed];
    int narrowest[GAPS_TRIED + 1], count = 0, soonest = NONE;
    double most_left = -INFINITY;
    for (int index = 0; index < builder->gap_count; index++) {
        const Gap *gap = &builder->gaps[index];
        if (gap->width < own->min_degree) continue;
        double left = gap->seconds - own->value / gap->width;
        if (left > most_left) most_left = left, soonest = index;
        if (left < 0) continue;
        int slot = 0;
        while (slot < count && builder->gaps[narrowest[slot]].width < gap->width) slot++;
        if (slot < count && builder->gaps[narrowest[slot]].width == gap->width) {
            if (gap->seconds > builder->gaps[narrowest[slot]].seconds) narrowest[slot] = index;
            continue;
        }
        for (int later = count; later > slot; later--) narrowest[later] = narrowest[later - 1];
        narrowest[slot] = index;
        count = MIN(count + 1, GAPS_TRIED);
    }
    Choice best = {.score = INFINITY};
    for (int k = 0; k < count; k++) {
        try_gap(builder, seed, narrowest[k], &best);
        if (narrowest[k] == soonest) soonest = NONE;
    }
    if (soonest != NONE) try_gap(builder, seed, soonest, &best);
    return best;
}

/* One phase of nested groups. */
static bool build_nested(Builder *builder) {
    builder->gaps[builder->gap_count++] = (Gap){0, builder->search->ranks, builder->step};
    while (builder->queue.left) {
        int seed = queue_next(&builder->queue, 0);
        count_surplus(builder);
        Choice choice = choose_among_gaps(builder, seed);
        if (choice.score == INFINITY) return false;
        commit_group(builder, seed, &choice);
    }
    builder->layout->phase_count = 1;
    return true;
}

/* False if the recipe leaves some sample without a place. */
bool build_layout(Search *search, const Recipe *recipe, Layout *layout) {
    Block *mark = search->scratch->newest;
    int *everyone = NEW(search->scratch, int, search->sample_count);
    for (int sample = 0; sample < search->sample_count; sample++) everyone[sample] = sample;
    Builder builder = {
        .search = search,
        .recipe = recipe,
        .layout = layout,
        .queue = new_queue(search, everyone, search->sample_count),
        .step = search->total_value / search->ranks * recipe->stretch,
        .recompute = NONE,
        .crowding = recipe->flat ? recipe->crowding : 0,
        .gaps = NEW(search->scratch, Gap, search->ranks),
        .placed = NEW(search->scratch, int, search->sample_count),
    };
    for (int sample = 0; sample < search->sample_count; sample++) account(&builder, sample, 1);
    layout->group_count = layout->phase_count = 0;
    bool built = recipe->flat ? build_flat(&builder) : build_nested(&builder);
    if (built) agree_on_recompute(search, layout);
    layout->seconds = built ? step_seconds(search, layout) : INFINITY;
    search->effort += 30.0 * search->sample_count;
    release(search->scratch, mark);
    return built;
}
