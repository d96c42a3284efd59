/* The times of micro-batches that keep a 1F1B pipeline of p stages busy.
 *
 * The first stage has p micro-batches in flight, so it waits whenever one is much longer than its neighbours. But
 * the pipeline fills and drains sooner on short ones. The best profiles that long searches find rise by a factor of
 * about 1 + 2 / (p - 1) each, and end like peak * (1 - (1 - 1 / p)^k), for the k-th from the last. Interleaved stages
 * behave like two plain ones whose micro-batches are whole waves.
 *
 * A long sample can force a peak above what memory holds of the others. Recompute then lets its neighbours grow too.
 */
#include "build.h"

#define PEAK_FACTOR 2.3     /* the best peak, over the geometric mean of a rank's work and a micro-batch's fixed cost */
#define STEEPEST_FALL 0.9   /* the last micro-batch's time over the peak, at most */
#define LONGEST_FALL 1000   /* micro-batches; by then the falling end has reached the peak */
#define STEP_OVER_RISE 1.5  /* the whole step's time, over that of the peak and all that rises to it, at least */
#define WAVE_SHARE 0.6      /* of its longest micro-batch's time: one long one need not set the time of its wave */
#define NEAR_PEAK 0.75      /* a share of the peak; a step that ends above it drains slowly */
#define END_SHARE 0.6       /* of the work left, kept for the falling end while it is still near the peak */
#define SHORTEST_END 0.5    /* a share of the last micro-batch's usual time; less work joins the rising end */
#define FLOORS_TO_SPLIT 2   /* work that is left makes one micro-batch, unless it fills this many of the shortest */

Ramp new_ramp(const Search *search, const Recipe *recipe) {
    const Problem *p = &search->problem;
    bool interleaved = p->virtual_stages > 1;
    double stages = interleaved ? 2 : (double)MAX(p->pipeline_stages, 2);
    double fixed = p->seconds_per_micro_batch + p->seconds_per_hop;
    return (Ramp){
        .wave = interleaved ? (int)p->micro_batch_multiple : 1,
        /* The bubble grows with the peak, and the fixed costs with the count. */
        .peak = PEAK_FACTOR * recipe->size * sqrt(search->total_value / search->ranks * fixed),
        .rise = 1 + recipe->rise * 2 / (stages - 1),
        .fall = MIN(recipe->fall / stages, STEEPEST_FALL),
        .floor = recipe->floor * fixed,
        .descent = recipe->descent,
    };
}

/* The first time of a falling end that takes `total` in all. */
static double falling_seconds(const Ramp *ramp, double total) {
    double seconds = 0;
    for (int k = 0; k < LONGEST_FALL; k++) {
        double longer = seconds + (ramp->peak - seconds) * ramp->fall;
        if (total <= longer) return seconds + (longer - seconds) * total / longer;
        total -= longer;
        seconds = longer;
    }
    return seconds;
}

/* `left` is the time of all waiting samples. The largest needs `shortest`, and memory holds about `longest`. */
double next_on_ramp(Ramp *ramp, double left, double shortest, double longest) {
    left /= ramp->wave;
    if (ramp->wave > 1) shortest *= WAVE_SHARE;
    if (!ramp->latest) {
        ramp->peak = MAX(MIN(ramp->peak, longest), shortest);
        double reachable = left / (1 + 1 / (ramp->rise - 1)) / STEP_OVER_RISE;
        ramp->earliest = ramp->latest = MAX(MIN(ramp->peak, reachable), shortest);
        return ramp->latest;
    }
    double rising = ramp->earliest / ramp->rise, shrink = 1 - 1 / ramp->rise;
    double for_the_end = left - MAX(rising - ramp->floor / ramp->rise, 0.0) / shrink;
    /* The step must not end on its peak, however little is left. */
    bool ends_high = ramp->latest > NEAR_PEAK * ramp->peak;
    double falling = falling_seconds(ramp, MAX(for_the_end, ends_high ? END_SHARE * left : 0));
    if (!ends_high && for_the_end < SHORTEST_END * ramp->peak * ramp->fall) {
        falling = 0;
        rising = left < FLOORS_TO_SPLIT * ramp->floor ? left : (left + ramp->floor / (ramp->rise - 1)) * shrink;
    }
    falling = MIN(falling, MIN(ramp->latest, MAX(longest, ramp->descent * ramp->latest)));
    if (ends_high) rising = MIN(rising, left * (1 - END_SHARE) * shrink);
    ramp->early = rising > falling;
    double *end = ramp->early ? &ramp->earliest : &ramp->latest;
    return *end = MAX(MIN(MAX(rising, falling), ramp->descent ? INFINITY : longest), shortest);
}
