/* Times a board's pipeline rank by rank.
 *
 * Taking each micro-batch to last as long as its slowest group is quick, but blind in two ways. Ranks that share no
 * group need not keep pace, and groups of equal time may load different stages: video the first, and text the last.
 */
#include <string.h>

#include "board.h"

/* Most moves leave the last rank alone. These give them a direction. */
#define MEAN_END_SHARE 0.6 /* of the ranks' mean end, beside the last one */
#define BUSY_SHARE 0.1     /* of their mean work, on top */

/* A group, or an idle rank with its filler. */
typedef struct {
    int first, end;
    Parts parts;
    double arrival; /* when it left its latest pass */
} Run;

/* The runs of one phase, which cover the pool. */
typedef struct {
    Run *runs, *end;
    double busy;
} Row;

struct Lanes {
    Row *rows; /* by phase */
    Row spare[2];
    double *clocks; /* by stage and rank */
    double seconds;
};

/* The group that would start on this rank after the move, which may be NULL. */
static const Group *group_after(const Board *board, const Move *move, int phase, int rank) {
    int id = cell_at(board, phase, rank)->head;
    for (int side = 0; move && side < sides_of(move); side++) {
        const Group *new = &move->groups[side];
        if (new->pack.count && new->phase == phase && new->first == rank) return new;
        if (id == move->ids[side]) id = NONE;
    }
    return id == NONE ? NULL : &board->groups[id];
}

static void lay_row(const Board *board, const Move *move, int phase, Row *row) {
    Search *search = board->search;
    row->end = row->runs;
    row->busy = 0;
    for (int rank = 0; rank < search->ranks; rank = row->end++->end) {
        const Group *group = group_after(board, move, phase, rank);
        Parts filler = {.seconds = search->problem.seconds_per_micro_batch};
        *row->end = (Run){rank, rank + (group ? group->degree : 1), group ? parts_of(search, group) : filler, 0};
        if (group) row->busy += group->degree * group->seconds;
    }
    search->effort += 10.0 * search->ranks;
}

static double run_lanes(Board *board) {
    Lanes *lanes = board->lanes;
    size_t ranks = (size_t)board->search->ranks, stages = (size_t)board->search->problem.pipeline_stages;
    double busy = 0, last = 0, sum = 0;
    memset(lanes->clocks, 0, stages * ranks * sizeof(double));
    for (Row *row = lanes->rows; row < lanes->rows + board->phase_count; row++) {
        busy += row->busy;
        for (Run *run = row->runs; run < row->end; run++) run->arrival = 0;
    }
    for (const Pass *pass = board->passes; pass < board->passes + board->pass_count; pass++) {
        double *clock = lanes->clocks + (size_t)pass->stage * ranks;
        const Row *row = &lanes->rows[board->phase_at[pass->batch]];
        for (Run *run = row->runs; run < row->end; run++) {
            double time = run->arrival;
            for (int rank = run->first; rank < run->end; rank++) time = MAX(time, clock[rank]);
            run->arrival = time += pass_seconds(pass, &run->parts);
            for (int rank = run->first; rank < run->end; rank++) clock[rank] = time;
        }
    }
    for (size_t rank = 0; rank < ranks; rank++) last = MAX(last, lanes->clocks[rank]), sum += lanes->clocks[rank];
    board->search->effort += effort_to_run_lanes(board->search, board->phase_count);
    return (1 - MEAN_END_SHARE) * last + (MEAN_END_SHARE * sum + BUSY_SHARE * busy / (double)stages) / (double)ranks;
}

double effort_to_run_lanes(const Search *search, int phases) {
    const Problem *p = &search->problem;
    return 6.0 * (double)(p->pipeline_stages * p->virtual_stages) * phases * search->ranks;
}

void add_lanes(Board *board) {
    Search *search = board->search;
    Lanes *lanes = board->lanes = NEW(search->scratch, Lanes, 1);
    lanes->rows = NEW(search->scratch, Row, board->phase_count);
    lanes->clocks = NEW(search->scratch, double, search->problem.pipeline_stages * search->ranks);
    for (int k = 0; k < 2; k++) lanes->spare[k].runs = NEW(search->scratch, Run, search->ranks);
    for (int phase = 0; phase < board->phase_count; phase++) {
        lanes->rows[phase].runs = NEW(search->scratch, Run, search->ranks);
        lay_row(board, NULL, phase, &lanes->rows[phase]);
    }
    lanes->seconds = run_lanes(board);
}

static void swap_rows(Row *a, Row *b) {
    Row kept = *a;
    *a = *b;
    *b = kept;
}

bool lanes_accept(Board *board, const Move *move, const int *phases, int count, double allowance) {
    Lanes *lanes = board->lanes;
    for (int k = 0; k < count; k++) {
        lay_row(board, move, phases[k], &lanes->spare[k]);
        swap_rows(&lanes->spare[k], &lanes->rows[phases[k]]);
    }
    double seconds = run_lanes(board);
    bool accepted = seconds - lanes->seconds <= allowance;
    if (accepted) lanes->seconds = seconds;
    for (int k = 0; k < count && !accepted; k++) swap_rows(&lanes->spare[k], &lanes->rows[phases[k]]);
    return accepted;
}
