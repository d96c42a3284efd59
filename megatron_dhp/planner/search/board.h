/* A layout under local search: board.c weighs and makes moves, and anneal.c proposes them. */
#ifndef DHP_BOARD_H
#define DHP_BOARD_H

#include "search.h"

#define MOST_MOVED 48

/* One rank in one phase. */
typedef struct {
    double seconds;
    double power;     /* (seconds / the phase's scale) to the board's power */
    int starts, ends; /* groups whose first rank is this one, and groups that end just before it */
    int cover;        /* groups that it is in */
    int head;         /* one of those that start here */
} Cell;

typedef struct {
    double scale, powers; /* the sum of its cells' powers */
    double seconds;       /* a smooth stand-in for the time of its slowest rank */
    double weight;        /* of its time in the step's */
    int group_count;
    int recompute; /* as in Group */
    Parts sum;     /* over its ranks, where the parts matter */
    Parts parts;   /* of `seconds`, in the proportions of the sum */
} Phase;

typedef struct {
    Cell *cell;
    double seconds, power;
} Undo;

typedef struct {
    Search *search;
    Group *groups; /* an empty one is a free slot */
    int *free_slots, free_count;
    int *next_group, *previous_group; /* that starts on the same cell */
    int *group_of, *first_sample, *next_sample, *previous_sample;
    Cell *cells;
    Phase *phases;
    int phase_count;
    int *phase_at; /* by place in the step */
    int squarings; /* the power is 2 to this */
    double negligible; /* a share of the scale whose power is next to nothing */
    Undo *undo;
    Pass *passes; /* the rest is for pipelines only */
    int pass_count;
    bool uneven; /* parts of a group's time fall on some passes more than on others */
    int *waited_for, *latest;
    double *ends, pipeline_seconds;
} Board;

/* Two groups as they would become, and the samples that would change sides. */
typedef struct {
    int ids[2]; /* a free slot's for a new group; the second may be NONE */
    Group groups[2];
    int moved_count, moved[MOST_MOVED];
} Move;

Board new_board(Search *search, const Layout *layout);
void save_board(const Board *board, Layout *layout);
void set_power(Board *board, int squarings);
void try_move(Board *board, Move *move, double allowance); /* makes it unless the step grows by more than this */
void try_swapping_phases(Board *board, int place, int other, double allowance);

static inline Cell *cell_at(const Board *board, int phase, int rank) {
    return board->cells + (size_t)phase * (size_t)(board->search->ranks + 1) + rank;
}

#endif
