/* A layout under local search: anneal.c proposes moves, and board.c weighs and makes them. In a pipeline it asks
 * pipeline.c and lanes.c. */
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
    double weighed_at;    /* its time when the weight was found */
    int group_count;
    int recompute; /* as in Group */
    Parts sum;     /* over its ranks, where the parts matter */
    Parts parts;   /* of `seconds`, in the proportions of the sum */
} Phase;

typedef struct {
    Cell *cell;
    double seconds, power;
} Undo;

typedef struct Wait Wait;
typedef struct Lanes Lanes;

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
    Wait *waits; /* by pass */
    int *latest; /* pass, by stage and then by micro-batch */
    double pipeline_seconds;
    double blur;         /* BY_SLOPE only: ends that are closer than this both count as waited for */
    int moves_unweighed; /* made since the pipeline last ran */
    Lanes *lanes;        /* BY_RANK only */
} Board;

/* Two groups as they would become, and the samples that would change sides. */
typedef struct {
    int ids[2]; /* a free slot's for a new group; the second may be NONE */
    Group groups[2];
    int moved_count, moved[MOST_MOVED];
} Move;

/* board.c */
Board new_board(Search *search, const Layout *layout, Judge judge);
void save_board(const Board *board, Layout *layout);
void set_power(Board *board, int squarings);
void try_move(Board *board, Move *move, double allowance); /* makes it unless the step grows by more than this */

/* pipeline.c */
void add_pipeline(Board *board);
void count_parts(Board *board, const Group *group, int sign); /* in its phase's sum */
double run_pipeline(Board *board);
void keep_pipeline(Board *board, double seconds); /* takes the latest run as the board's, and weighs each phase */
void try_swapping_phases(Board *board, int place, int other, double allowance);

/* lanes.c */
void add_lanes(Board *board);
/* Takes over the move, which changes these phases, unless the step grows by more than the allowance. */
bool lanes_accept(Board *board, const Move *move, const int *phases, int count, double allowance);

static inline int sides_of(const Move *move) { return move->ids[1] == NONE ? 1 : 2; }

static inline Cell *cell_at(const Board *board, int phase, int rank) {
    return board->cells + (size_t)phase * (size_t)(board->search->ranks + 1) + rank;
}

#endif
