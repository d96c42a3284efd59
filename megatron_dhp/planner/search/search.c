/* The entry point, and the race between recipes: many are built and briefly improved, and the best few at length. */
#include <stdlib.h>

#include "search.h"

#define FINALISTS 4
#define FAR_FROM_BOUND 1.05
#define LARGE_STEP 512  /* samples */
#define RACE_SHARE 0.3  /* of the effort for a pipeline whose layers are known */
#define RUNS_BY_RANK 50 /* for each sample; with fewer, judging by rank is not worth its cost */

static double between(Search *search, double low, double high) { return low + (high - low) * random_share(search); }

static int nth_unit(const Search *search, int number) {
    int node = search->node_size, units[] = {1, 1, node, 2, MAX(node / 2, 1), 1, 2 * node};
    return units[number % 7];
}

/* The first few are the ones most likely to win, since a large step has time for no others. */
static Recipe nth_recipe(Search *search, int number) {
    Recipe recipe = {
        .flat = search->flat || number == 1,
        .level = number % 8 == 2,
        .unit = nth_unit(search, number),
        .stretch = 1.005,
        .tolerance = 0.01,
        .size = 0.95,
        .rise = 0.8,
        .fall = 0.9,
        .floor = 4,
        .reach = search->node_size,
    };
    int most = (int)search->problem.most_recompute;
    if (most) recipe.descent = 0.85;
    if (search->problem.layers) recipe.rise = 0.53; /* uneven stages leave less slack for a steep one */
    if (number < (search->flat ? 1 : 3)) return recipe;
    recipe.flat = search->flat || random_share(search) < 0.15;
    recipe.stretch = 1 + between(search, 0, 0.025) * (number % 5 ? 1 : 5);
    recipe.tolerance = between(search, 0, 0.04);
    recipe.noise = between(search, 0, 0.04);
    recipe.size *= between(search, 0.6, search->problem.pipeline_stages > 1 && !recipe.level ? 2 : 1.1);
    recipe.rise *= between(search, 0.7, 1.3);
    recipe.fall *= between(search, 0.7, 1.5);
    recipe.floor *= between(search, 0.5, 3);
    if (!most) return recipe;
    recipe.descent = random_share(search) < 0.8 ? between(search, 0.6, 1) : 0;
    if (random_share(search) < 0.3) recipe.crowding = random_below(search, most + 1);
    recipe.reach = 1 + random_below(search, MIN(2 * search->node_size, search->ranks));
    if (random_share(search) < 0.3) recipe.reach = search->ranks;
    return recipe;
}

/* Puts the trial among the finalists, which are sorted, if it beats one. The loser's storage becomes the trial's. */
static void enter(Layout *finalists, Layout *trial) {
    for (int k = 0; k < FINALISTS && trial->seconds != finalists[k].seconds; k++) {
        if (trial->seconds > finalists[k].seconds) continue;
        Layout loser = finalists[k];
        finalists[k] = *trial;
        *trial = loser;
    }
}

/* Planning runs beside training, so it may take about 1% of the step. */
static double effort_allowed(const Search *search, double step) {
    return MIN(MAX(9e6 * step, 1e6 + 3e3 * search->sample_count), 4e8);
}

static double usual_effort(const Search *search) {
    double samples = search->sample_count;
    return MAX(6e6, 75 * samples * samples) * (search->problem.pipeline_stages > 1 ? 6 : 1);
}

/* As bound_seconds in timing.py. */
static double bound_seconds(const Search *search) {
    const Problem *p = &search->problem;
    double tokens = 0;
    for (int sample = 0; sample < search->sample_count; sample++) tokens += (double)search->samples[sample].tokens;
    if (p->most_recompute) tokens *= p->recomputed_memory_share;
    double fixed = tokens / (double)p->max_tokens_per_rank * p->seconds_per_micro_batch;
    return (search->total_work + fixed) / search->ranks / (double)p->pipeline_stages;
}

/* `best` comes in as the best layout so far, and runs in the final if it is good enough. */
static void race(Search *search, Layout *best, double effort) {
    bool piped = search->problem.pipeline_stages > 1;
    double start = search->effort, heat = piped ? 0.05 : 0.01;
    double sprint = MIN((piped && !search->problem.layers ? 7500.0 : 2500.0) * search->sample_count, effort / 12);
    Layout finalists[FINALISTS], trial = new_layout(search);
    for (int k = 0; k < FINALISTS; k++) finalists[k] = new_layout(search);
    for (int number = 0; search->effort < start + 0.55 * effort; number++) {
        Recipe recipe = nth_recipe(search, number);
        if (!build_layout(search, &recipe, &trial)) continue;
        anneal(search, &trial, sprint, heat, BY_PHASE);
        enter(finalists, &trial);
    }
    copy_layout(search, &trial, best);
    enter(finalists, &trial);
    if (finalists[0].seconds == INFINITY) return;
    double left = MAX(start + effort - search->effort, effort / 4);
    int count = (int)MIN(MAX(left / (6 * sprint), 1), FINALISTS), winner = 0;
    for (int k = 0; k < count && count > 1 && finalists[k].seconds < INFINITY; k++) {
        anneal(search, &finalists[k], left / 2 / count, heat, BY_PHASE);
        if (finalists[k].seconds < finalists[winner].seconds) winner = k;
    }
    anneal(search, &finalists[winner], count > 1 ? left / 2 : left, heat / 2, BY_PHASE);
    if (finalists[winner].seconds < best->seconds) copy_layout(search, best, &finalists[winner]);
}

/* More effort gains next to nothing near the bound, so only a step that is still far from it gets a second race. */
static void improve(Search *search, Layout *best) {
    double effort = MIN(usual_effort(search), effort_allowed(search, best->seconds));
    race(search, best, effort);
    double more = MIN(effort_allowed(search, best->seconds) - effort, 4 * effort);
    if (more >= effort && best->seconds > FAR_FROM_BOUND * bound_seconds(search)) race(search, best, more);
}

/* Few samples make coarse micro-batches, whose balance repays a long search. Many balance easily, and there planning
 * must stay below half the time of Megatron's own scheduler. */
static double effort_for_job(const Search *search, double step) {
    bool piped = search->problem.pipeline_stages > 1;
    double samples = search->sample_count, squared = samples * samples;
    double for_few = piped ? MIN(3e6 * samples, 5e12 / squared) : MIN(5e5 * samples, 1.3e7);
    double share = samples < LARGE_STEP ? 1 : piped ? 0.4 : 0.75; /* a pipeline's static layouts take longer */
    return MIN(MAX(for_few, 75 * squared), share * effort_allowed(search, step));
}

/* For a problem that gives its layers. Rings and recompute keep its best plans far from the bound, which
 * therefore cannot tell when to stop. A pipeline's winner goes on to the other two judges. */
static void improve_job(Search *search, Layout *best) {
    double effort = effort_for_job(search, best->seconds), end = search->effort + effort;
    bool piped = search->problem.pipeline_stages > 1;
    race(search, best, piped ? RACE_SHARE * effort : effort);
    if (best->seconds == INFINITY) return;
    if (!search->flat) level_packs(search, best);
    if (!piped) return;
    double left = MAX(end - search->effort, effort / 4);
    double runs = left / effort_to_run_lanes(search, best->phase_count);
    bool by_rank = !search->problem.lock_step && runs > RUNS_BY_RANK * search->sample_count;
    anneal(search, best, by_rank ? left / 4 : left, 0.015, BY_SLOPE);
    if (by_rank) anneal(search, best, left * 3 / 4, 0.04, BY_RANK);
}

static int64_t write_plan(Search *search, const Layout *layout, int64_t *groups, int64_t *group_of) {
    int *batch_of = NEW(search->scratch, int, layout->group_count);
    int *order = NEW(search->scratch, int, layout->group_count);
    number_micro_batches(search, layout, batch_of, order);
    for (int g = 0; g < layout->group_count; g++, groups += 6) {
        Group *group = &layout->groups[g];
        Setting setting = price(search, group);
        groups[0] = batch_of[g];
        groups[1] = group->first;
        groups[2] = group->degree;
        groups[3] = setting.cut->a2a;
        groups[4] = setting.recompute;
        groups[5] = setting.cut->one_exchange;
    }
    for (int sample = 0; sample < search->sample_count; sample++)
        group_of[search->samples[sample].id] = layout->group_of[sample];
    return layout->group_count;
}

static int64_t run(Search *search, const int64_t *node_of, const int64_t *sizes, const double *density,
                   bool only_static, int64_t *groups, int64_t *group_of, double *seconds) {
    if (setjmp(search->lasting->exhausted)) return -1;
    if (setjmp(search->scratch->exhausted)) return -1;
    prepare(search, node_of, sizes, density);
    Layout best = new_layout(search);
    try_static_layouts(search, &best, only_static);
    if (!only_static) (search->problem.layers ? improve_job : improve)(search, &best);
    *seconds = best.seconds;
    return best.seconds < INFINITY ? write_plan(search, &best, groups, group_of) : 0;
}

/* `sizes` is [sample_count, 5], with the pieces last, and every sample fits the pool. Writes (micro-batch, first rank,
 * degree, a2a, recompute, one exchange) for each group, each sample's group, and the step's time. Returns the count of
 * groups: 0 if no plan was found, and -1 if memory ran out. It keeps no state, so threads may call it at once. */
__attribute__((visibility("default"))) int64_t dhp_search(const Problem *problem, const int64_t *node_of,
                                                          const int64_t *sizes, const double *density,
                                                          int64_t sample_count, int64_t only_static, int64_t *groups,
                                                          int64_t *group_of, double *seconds) {
    Arena lasting = {0}, scratch = {0};
    Search search = {
        .problem = *problem,
        .ranks = (int)problem->ranks,
        .sample_count = (int)sample_count,
        .random = 1,
        .lasting = &lasting,
        .scratch = &scratch,
    };
    int64_t count = run(&search, node_of, sizes, density, only_static, groups, group_of, seconds);
    release(&scratch, NULL);
    release(&lasting, NULL);
    return count;
}
