/* Evens out the packs that the same ranks run one after another. At no cost in time, it lowers their peak memory. */
#include "search.h"

#define TRIES 6              /* for each group */
#define ROUNDING (1 + 1e-12) /* sums of the same times, in another order */

/* The samples of each group, by falling memory. */
typedef struct {
    int *first, *next;
    int *members, *sides; /* of the pair at hand */
} Lists;

static int64_t memory_of(const Group *group) { return group->pack.rows * group->degree + group->pack.charge; }

static void prepend(Lists *lists, Layout *layout, int sample, int id) {
    lists->next[sample] = lists->first[id];
    lists->first[id] = sample;
    layout->group_of[sample] = id;
}

/* Deals two groups' samples anew, each to the emptier, and keeps that if it is more even and no slower. */
static void level_pair(Search *search, Layout *layout, Lists *lists, const int ids[2]) {
    Group *old[2] = {&layout->groups[ids[0]], &layout->groups[ids[1]]}, new[2] = {*old[0], *old[1]};
    int heads[2] = {lists->first[ids[0]], lists->first[ids[1]]}, count = 0;
    new[0].pack = new[1].pack = (Pack){0};
    for (; heads[0] != NONE || heads[1] != NONE; count++) {
        int from = heads[0] == NONE || (heads[1] != NONE && heads[1] < heads[0]);
        int sample = lists->members[count] = heads[from];
        int side = lists->sides[count] = memory_of(&new[1]) < memory_of(&new[0]);
        heads[from] = lists->next[sample];
        pack_add(&new[side].pack, &search->samples[sample], new[side].degree, 1);
    }
    if (MAX(memory_of(&new[0]), memory_of(&new[1])) >= MAX(memory_of(old[0]), memory_of(old[1]))) return;
    price(search, &new[0]);
    price(search, &new[1]);
    if (new[0].seconds + new[1].seconds > (old[0]->seconds + old[1]->seconds) * ROUNDING) return;
    for (int side = 0; side < 2; side++) *old[side] = new[side], lists->first[ids[side]] = NONE;
    while (count--) prepend(lists, layout, lists->members[count], ids[lists->sides[count]]);
}

void level_packs(Search *search, Layout *layout) {
    Arena *arena = search->scratch;
    Block *mark = arena->newest;
    int count = layout->group_count, samples = search->sample_count;
    Layout trial = new_layout(search);
    copy_layout(search, &trial, layout);
    Lists lists = {.first = NEW(arena, int, count), .next = NEW(arena, int, samples)};
    lists.members = NEW(arena, int, samples);
    lists.sides = NEW(arena, int, samples);
    int *order = NEW(arena, int, count), *firsts = NEW(arena, int, count), *degrees = NEW(arena, int, count);
    for (int g = 0; g < count; g++) {
        lists.first[g] = NONE, order[g] = g;
        firsts[g] = trial.groups[g].first, degrees[g] = trial.groups[g].degree;
    }
    for (int sample = samples - 1; sample >= 0; sample--) prepend(&lists, &trial, sample, trial.group_of[sample]);
    sort_by(search, order, count, degrees, search->ranks + 1);
    sort_by(search, order, count, firsts, search->ranks);
    for (int start = 0, end = 0; start < count; start = end) {
        int head = order[start];
        while (end < count && firsts[order[end]] == firsts[head] && degrees[order[end]] == degrees[head]) end++;
        int width = end - start;
        for (int k = 0; width > 1 && k < TRIES * width; k++) {
            int other = (k + 1 + random_below(search, width - 1)) % width;
            level_pair(search, &trial, &lists, (int[]){order[start + k % width], order[start + other]});
        }
    }
    trial.seconds = step_seconds(search, &trial);
    if (trial.seconds <= layout->seconds * ROUNDING) copy_layout(search, layout, &trial);
    release(arena, mark);
}
