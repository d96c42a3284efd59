/* Keeps the step's time up to date as groups change.
 *
 * A phase lasts as long as its slowest rank, but most moves leave that rank alone, so a maximum gives them no
 * direction. The board uses a power mean of the ranks' times instead, which nears the maximum as the power rises.
 */
#include "board.h"

#define STIFFNESS 0.5 /* BY_SLOPE: how dearly a phase strays from where its slope was found */
#define LENIENCE 0.005 /* BY_RANK: a move is run if by the weights it adds no more than this share of the step */

static inline double power_of(const Board *board, double share) {
    if (share < board->negligible) return 0;
    for (int k = 0; k < board->squarings; k++) share *= share;
    return share;
}

static inline double root_of(const Board *board, double power) {
    for (int k = 0; k < board->squarings; k++) power = sqrt(power);
    return power;
}

/* Sums the phase's powers afresh, relative to its slowest rank, and stores them in the cells if asked. */
static void measure(Board *board, int index, Phase *phase, bool store) {
    Cell *cells = cell_at(board, index, 0), *end = cells + board->search->ranks;
    double seconds = 0, power = 0;
    phase->scale = 1e-30;
    phase->powers = 0;
    for (Cell *cell = cells; cell < end; cell++) phase->scale = MAX(phase->scale, cell->seconds);
    for (Cell *cell = cells; cell < end; cell++) {
        if (cell->seconds != seconds) power = power_of(board, (seconds = cell->seconds) / phase->scale);
        phase->powers += power;
        if (store) cell->power = power;
    }
    phase->seconds = phase->scale * root_of(board, phase->powers / board->search->ranks);
    board->search->effort += 50 + 4.0 * board->search->ranks;
}

void set_power(Board *board, int squarings) {
    board->squarings = squarings;
    board->negligible = root_of(board, 1e-30);
    for (int phase = 0; phase < board->phase_count; phase++) measure(board, phase, &board->phases[phase], true);
    if (board->passes) keep_pipeline(board, run_pipeline(board));
}

static void mark_ranks(Board *board, const Group *group, int sign) {
    Cell *cells = cell_at(board, group->phase, group->first);
    cells[0].starts += sign;
    cells[group->degree].ends += sign;
    for (int rank = 0; rank < group->degree; rank++) cells[rank].cover += sign;
}

/* Lists are linked both ways, so that a move takes the same time however many groups and samples a step has. */
static void link_item(int *head, int *next, int *previous, int item) {
    next[item] = *head;
    previous[item] = NONE;
    if (*head != NONE) previous[*head] = item;
    *head = item;
}

static void unlink_item(int *head, int *next, int *previous, int item) {
    *(previous[item] == NONE ? head : &next[previous[item]]) = next[item];
    if (next[item] != NONE) previous[next[item]] = previous[item];
}

static int *list_of(Board *board, const Group *group) { return &cell_at(board, group->phase, group->first)->head; }

static void link_group(Board *board, int id) {
    link_item(list_of(board, &board->groups[id]), board->next_group, board->previous_group, id);
}

static void link_sample(Board *board, int sample, int id) {
    board->group_of[sample] = id;
    link_item(&board->first_sample[id], board->next_sample, board->previous_sample, sample);
}

/* Whether the group's ranks are free or, where groups may nest, cut across no other group. */
static bool has_room(const Board *board, const Group *group) {
    const Cell *cells = cell_at(board, group->phase, group->first);
    if (board->search->flat) {
        for (int rank = 0; rank < group->degree; rank++)
            if (cells[rank].cover) return false;
        return true;
    }
    /* Groups nest like brackets, so the latest to start is the first to end. */
    int open = 0, flush = cells[0].starts;
    for (int rank = 1; rank < group->degree; rank++) {
        open -= cells[rank].ends;
        if (open < 0) flush += open, open = 0;
        if (flush < 0) return false;
        open += cells[rank].starts;
    }
    return open <= cells[group->degree].ends;
}

static inline bool stays(const Group *old, const Group *new) {
    return old->pack.count && new->pack.count && old->phase == new->phase && old->first == new->first &&
           old->degree == new->degree;
}

/* Moves the marks from the old groups' ranks to the new ones', or changes nothing and returns false. */
static bool claim_ranks(Board *board, const Move *move, int sides) {
    const Group *lifted[2], *laid[2];
    int lifted_count = 0, laid_count = 0;
    for (int side = 0; side < sides; side++) {
        const Group *old = &board->groups[move->ids[side]];
        if (old->pack.count && !stays(old, &move->groups[side])) mark_ranks(board, lifted[lifted_count++] = old, -1);
    }
    for (int side = 0; side < sides; side++) {
        const Group *new = &move->groups[side];
        if (!new->pack.count || stays(&board->groups[move->ids[side]], new)) continue;
        if (!has_room(board, new)) {
            while (laid_count) mark_ranks(board, laid[--laid_count], -1);
            while (lifted_count) mark_ranks(board, lifted[--lifted_count], 1);
            return false;
        }
        mark_ranks(board, laid[laid_count++] = new, 1);
    }
    return true;
}

static void give_back_ranks(Board *board, const Move *move, int sides) {
    for (int side = 0; side < sides; side++) {
        const Group *old = &board->groups[move->ids[side]], *new = &move->groups[side];
        if (new->pack.count) mark_ranks(board, new, -1);
        if (old->pack.count) mark_ranks(board, old, 1);
    }
}

static void make_move(Board *board, const Move *move, int sides) {
    for (int side = 0; side < sides; side++) board->free_count -= !board->groups[move->ids[side]].pack.count;
    for (int side = 0; side < sides; side++) {
        int id = move->ids[side];
        Group *group = &board->groups[id];
        if (group->pack.count) unlink_item(list_of(board, group), board->next_group, board->previous_group, id);
        *group = move->groups[side];
        if (group->pack.count)
            link_group(board, id);
        else
            board->free_slots[board->free_count++] = id;
    }
    for (int k = 0; k < move->moved_count; k++) {
        int sample = move->moved[k], from = board->group_of[sample];
        unlink_item(&board->first_sample[from], board->next_sample, board->previous_sample, sample);
        link_sample(board, sample, move->ids[from == move->ids[0]]);
    }
}

static Undo *add_seconds(Board *board, const Group *group, double change, Undo *undo) {
    Phase *phase = &board->phases[group->phase];
    Cell *cell = cell_at(board, group->phase, group->first);
    double seconds = -1, power = 0, inverse = 1 / phase->scale, powers = phase->powers;
    for (Cell *end = cell + group->degree; cell < end; cell++) {
        *undo++ = (Undo){cell, cell->seconds, cell->power};
        if (cell->seconds != seconds) power = power_of(board, ((seconds = cell->seconds) + change) * inverse);
        powers += power - cell->power;
        cell->seconds += change;
        cell->power = power;
    }
    phase->powers = powers;
    return undo;
}

/* A running sum far from 1 has lost its precision, or will as it comes back. */
static inline bool well_scaled(const Phase *phase) { return phase->powers > 1e-4 && phase->powers < 1e5; }

/* The pipeline's time curves upward, so a slope holds only near where it was found. */
static inline double straying(const Board *board, const Phase *phase) {
    double on_a_stage = (phase->seconds - phase->weighed_at) / (double)board->search->problem.pipeline_stages;
    return STIFFNESS * on_a_stage * on_a_stage / board->blur;
}

/* A move touches one phase or two. */
void try_move(Board *board, Move *move, double allowance) {
    Search *search = board->search;
    int sides = sides_of(move), touched[2] = {move->groups[0].phase, move->groups[0].phase};
    for (int side = 0; side < sides; side++) {
        Group *new = &move->groups[side];
        const Group *old = &board->groups[move->ids[side]];
        price(search, new);
        if (new->seconds == INFINITY) return;
        if (new->phase != touched[0]) touched[1] = new->phase;
        if (old->pack.count && old->phase != touched[0]) touched[1] = old->phase;
    }
    Phase before[2] = {board->phases[touched[0]], board->phases[touched[1]]};
    int phases = touched[0] == touched[1] ? 1 : 2;
    Undo *undo = board->undo;
    /* Time comes off first, so that no rank's passes through a peak that would swamp the running sum. */
    for (int side = 0; side < sides; side++) {
        const Group *old = &board->groups[move->ids[side]], *new = &move->groups[side];
        double change = (stays(old, new) ? new->seconds : 0) - old->seconds;
        if (old->pack.count && change < 0) undo = add_seconds(board, old, change, undo);
        board->phases[old->phase].group_count -= old->pack.count > 0;
    }
    for (int side = 0; side < sides; side++) {
        const Group *old = &board->groups[move->ids[side]], *new = &move->groups[side];
        double change = new->seconds - (stays(old, new) ? old->seconds : 0);
        if (change > 0) undo = add_seconds(board, new, change, undo);
        board->phases[new->phase].group_count += new->pack.count > 0;
    }
    search->effort += 90 + 3.0 * (double)(undo - board->undo);

    double growth = 0, pipeline_seconds = 0;
    for (int k = 0; k < phases; k++) {
        Phase *phase = &board->phases[touched[k]];
        if (phase->powers > 1e-4 && phase->powers < INFINITY)
            phase->seconds = phase->scale * root_of(board, phase->powers / search->ranks);
        else if (phases == 1 && phase->powers == INFINITY)
            phase->seconds = INFINITY;
        else
            measure(board, touched[k], phase, false), phase->powers = 0;
        growth += phase->weight * (phase->seconds - before[k].seconds);
        if (board->blur) growth += straying(board, phase) - straying(board, &before[k]);
        if (!phase->group_count && (search->problem.micro_batch_multiple > 1 || board->lanes)) growth = INFINITY;
    }
    /* The old critical path is still a path, so a pipeline grows by no less than that. */
    double limit = board->lanes ? LENIENCE * board->pipeline_seconds : allowance;
    bool runs_pipeline = board->passes && !board->blur && !board->lanes;
    for (int side = 0; side < sides && board->passes && growth <= limit; side++) {
        count_parts(board, &board->groups[move->ids[side]], -1);
        count_parts(board, &move->groups[side], 1);
    }
    if (runs_pipeline && growth <= limit) {
        pipeline_seconds = run_pipeline(board);
        growth = pipeline_seconds - board->pipeline_seconds;
    }
    bool taken = growth <= limit && claim_ranks(board, move, sides);
    if (taken && board->lanes && !(taken = lanes_accept(board, move, touched, phases, allowance)))
        give_back_ranks(board, move, sides);

    if (taken) {
        make_move(board, move, sides);
        for (int k = 0; k < phases; k++)
            if (!well_scaled(&board->phases[touched[k]])) measure(board, touched[k], &board->phases[touched[k]], true);
        if (runs_pipeline)
            keep_pipeline(board, pipeline_seconds);
        else if (board->blur && ++board->moves_unweighed > board->phase_count / 2)
            keep_pipeline(board, run_pipeline(board));
        search->effort += 60;
        return;
    }
    while (undo != board->undo) {
        undo--;
        undo->cell->seconds = undo->seconds;
        undo->cell->power = undo->power;
    }
    for (int k = 0; k < phases; k++) board->phases[touched[k]] = before[k];
}

Board new_board(Search *search, const Layout *layout, Judge judge) {
    Arena *arena = search->scratch;
    /* A pipeline that is not full gains from a further micro-batch, so it gets an empty one to move samples to. */
    bool spare = layout->phase_count < search->problem.pipeline_stages && search->problem.micro_batch_multiple == 1 &&
                 judge == BY_PHASE;
    int slots = search->sample_count + 1, phases = layout->phase_count + spare;
    size_t cells = (size_t)phases * (size_t)(search->ranks + 1);
    Board board = {.search = search, .phase_count = phases};
    board.groups = NEW(arena, Group, slots);
    board.free_slots = NEW(arena, int, slots);
    board.next_group = NEW(arena, int, slots);
    board.previous_group = NEW(arena, int, slots);
    board.first_sample = NEW(arena, int, slots);
    board.group_of = NEW(arena, int, search->sample_count);
    board.next_sample = NEW(arena, int, search->sample_count);
    board.previous_sample = NEW(arena, int, search->sample_count);
    board.cells = NEW(arena, Cell, cells);
    board.phases = NEW(arena, Phase, phases);
    board.phase_at = NEW(arena, int, phases);
    board.undo = NEW(arena, Undo, 4 * search->ranks);
    for (size_t cell = 0; cell < cells; cell++) board.cells[cell].head = NONE;
    for (int phase = 0; phase < phases; phase++) {
        board.phase_at[phase] = phase;
        board.phases[phase] = (Phase){.weight = 1, .recompute = search->one_count ? 0 : NONE};
    }
    for (int id = slots - 1; id >= 0; id--) {
        board.first_sample[id] = NONE;
        if (id >= layout->group_count) {
            board.free_slots[board.free_count++] = id;
            continue;
        }
        Group *group = &board.groups[id];
        *group = layout->groups[id];
        group->shape = shape_at(search, group->first, group->degree); /* a static layout has fixed its a2a size */
        price(search, group);
        count_parts(&board, group, 1);
        board.phases[group->phase].recompute = group->recompute;
        link_group(&board, id);
        mark_ranks(&board, group, 1);
        board.phases[group->phase].group_count++;
        for (int rank = 0; rank < group->degree; rank++)
            cell_at(&board, group->phase, group->first + rank)->seconds += group->seconds;
    }
    for (int sample = 0; sample < search->sample_count; sample++) link_sample(&board, sample, layout->group_of[sample]);
    if (search->problem.pipeline_stages > 1 && phases % search->problem.micro_batch_multiple == 0) add_pipeline(&board);
    if (board.passes && judge == BY_RANK) add_lanes(&board);
    search->effort += 1000 + 50.0 * slots + 5.0 * (double)cells;
    return board;
}

void save_board(const Board *board, Layout *layout) {
    layout->group_count = layout->phase_count = 0;
    for (int place = 0; place < board->phase_count; place++) {
        int phase = board->phase_at[place];
        for (int rank = 0; rank < board->search->ranks; rank++)
            for (int id = cell_at(board, phase, rank)->head; id != NONE; id = board->next_group[id]) {
                for (int sample = board->first_sample[id]; sample != NONE; sample = board->next_sample[sample])
                    layout->group_of[sample] = layout->group_count;
                layout->groups[layout->group_count] = board->groups[id];
                layout->groups[layout->group_count++].phase = layout->phase_count;
            }
        layout->phase_count += board->phases[phase].group_count > 0;
    }
    board->search->effort += 15.0 * board->search->sample_count;
    agree_on_recompute(board->search, layout);
    layout->seconds = step_seconds(board->search, layout);
}
