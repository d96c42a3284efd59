/* Times a board's pipeline as if each micro-batch took its phase's time on every rank, and weighs the phases. */
#include "board.h"

/* Micro-batches off a pipeline's critical path count a little too, so that they make room for others' samples. */
#define OFF_PATH 0.03

/* A pass, and the two that it waits for. */
struct Wait {
    int own, input; /* the latest on its stage, and of its micro-batch */
    double lean;    /* how far it is `own` that it waits for, from 0 to 1 */
    double end;
    double flow; /* how far it lies on the critical path */
};

void add_pipeline(Board *board) {
    Search *search = board->search;
    board->pass_count = schedule_passes(search, board->phase_count, &board->passes);
    board->waits = NEW(search->scratch, Wait, board->pass_count + 1); /* the last stands for the step's start */
    board->latest = NEW(search->scratch, int, search->problem.pipeline_stages + board->phase_count);
}

static inline void add_parts(Parts *sum, Parts parts, double times) {
    sum->seconds += times * parts.seconds;
    sum->again += times * parts.again;
    sum->encoder += times * parts.encoder;
    sum->head += times * parts.head;
}

void count_parts(Board *board, const Group *group, int sign) {
    if (board->search->problem.layers && group->pack.count)
        add_parts(&board->phases[group->phase].sum, parts_of(board->search, group), sign * group->degree);
}

double run_pipeline(Board *board) {
    int stages = (int)board->search->problem.pipeline_stages;
    int *on_stage = board->latest, *of_batch = board->latest + stages;
    double sum = 0, blur = board->blur, steepness = blur ? 0.5 / blur : 0;
    for (int k = 0; k < stages + board->phase_count; k++) board->latest[k] = board->pass_count;
    for (Phase *phase = board->phases; phase < board->phases + board->phase_count; phase++) {
        phase->parts = (Parts){0};
        if (phase->sum.seconds > 0) add_parts(&phase->parts, phase->sum, phase->seconds / phase->sum.seconds);
        sum += phase->parts.seconds = phase->seconds;
    }
    for (int k = 0; k < board->pass_count; k++) {
        const Pass *pass = &board->passes[k];
        Wait *wait = &board->waits[k];
        double own = board->waits[wait->own = on_stage[pass->stage]].end;
        double input = board->waits[wait->input = of_batch[pass->batch]].end, start = MAX(own, input);
        wait->lean = own >= input;
        if (blur && fabs(own - input) < blur) { /* a parabola rounds off the maximum's corner */
            double weaker = 0.5 - fabs(own - input) * steepness;
            wait->lean = 0.5 + (own - input) * steepness;
            start += weaker * weaker * blur;
        }
        wait->end = start + pass_seconds(pass, &board->phases[board->phase_at[pass->batch]].parts);
        on_stage[pass->stage] = of_batch[pass->batch] = k;
    }
    board->search->effort += 6.0 * board->pass_count;
    return board->waits[on_stage[0]].end + OFF_PATH * sum / stages;
}

static inline void add_weight(Board *board, int k, double flow) {
    const Pass *pass = &board->passes[k];
    Phase *phase = &board->phases[board->phase_at[pass->batch]];
    bool has_parts = phase->sum.seconds > 0 && phase->seconds > 0;
    phase->weight += flow * (has_parts ? pass_seconds(pass, &phase->parts) / phase->seconds : pass->share.seconds);
}

void keep_pipeline(Board *board, double seconds) {
    Wait *waits = board->waits;
    int last = board->latest[0];
    board->pipeline_seconds = seconds;
    board->moves_unweighed = 0;
    for (Phase *phase = board->phases; phase < board->phases + board->phase_count; phase++) {
        phase->weight = OFF_PATH / (double)board->search->problem.pipeline_stages;
        phase->weighed_at = phase->seconds;
    }
    if (!board->blur) {
        for (int k = last; k != board->pass_count; k = waits[k].lean ? waits[k].own : waits[k].input)
            add_weight(board, k, 1);
        return;
    }
    for (int k = 0; k < board->pass_count; k++) waits[k].flow = k == last;
    for (int k = last; k >= 0; k--) {
        waits[waits[k].own].flow += waits[k].flow * waits[k].lean;
        waits[waits[k].input].flow += waits[k].flow * (1 - waits[k].lean);
        add_weight(board, k, waits[k].flow);
    }
    board->search->effort += 6.0 * board->pass_count;
}

void try_swapping_phases(Board *board, int place, int other, double allowance) {
    if (board->moves_unweighed) keep_pipeline(board, run_pipeline(board));
    int *at = board->phase_at, first = at[place], second = at[other];
    at[place] = second, at[other] = first;
    double seconds = run_pipeline(board);
    if (board->lanes ? lanes_accept(board, NULL, NULL, 0, allowance) : seconds - board->pipeline_seconds <= allowance)
        keep_pipeline(board, seconds);
    else
        at[place] = first, at[other] = second;
}
