/* A layout under construction: build.c forms groups, flat.c whole micro-batches, and ramp.c times those. */
#ifndef DHP_BUILD_H
#define DHP_BUILD_H

#include "search.h"

#define NARROW 32 /* gaps up to this wide may lack samples that can use them */
#define MISSES 6  /* samples that a group turns down before it is closed */

/* Ranks that have the same time left before the target. */
typedef struct {
    int first, width;
    double seconds;
} Gap;

typedef struct {
    Search *search;
    const Recipe *recipe;
    Layout *layout;
    Queue queue; /* its places are the samples' own numbers */
    double step; /* the target time of the whole step */
    int recompute; /* of the groups being built, as in Group */
    int crowding;  /* the recomputed layers up to which they are filled */
    double value_left;
    double supply[NARROW + 1]; /* the value of waiting samples, by the fewest ranks that they can run on */
    double surplus[NARROW + 1]; /* the value that can run on this many ranks, less the room in gaps no wider */
    Gap *gaps;
    int gap_count;
    int *placed, placed_count; /* samples in the order of placing, to undo it */
} Builder;

typedef struct {
    Group group;
    int gap;
    double value, score;
} Choice;

/* The times of a pipeline's micro-batches, handed out from the longest, in the middle, toward both ends. */
typedef struct {
    int wave; /* micro-batches that are given one time */
    double peak, rise, fall, floor, descent;
    double earliest, latest; /* the times at the two ends so far */
    bool early;              /* the latest time handed out belongs before the others */
} Ramp;

/* build.c */
void count_surplus(Builder *builder);
void try_gap(Builder *builder, int seed, int gap_index, Choice *best);
void commit_group(Builder *builder, int seed, Choice *choice);
void undo_groups(Builder *builder, int placed_count, int group_count);

/* flat.c */
bool build_flat(Builder *builder);

/* ramp.c */
Ramp new_ramp(const Search *search, const Recipe *recipe);
double next_on_ramp(Ramp *ramp, double left, double shortest, double longest);

#endif
