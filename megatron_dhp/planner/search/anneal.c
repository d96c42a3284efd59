/* Improves a layout by random moves, taking a few that make it worse while the search is hot. */
#include "board.h"

#define ROUNDS 5 /* the board's power doubles from one to the next */
#define SAVED_ROUNDS 2 /* the last ones, whose layouts are timed exactly */
#define FIRST_SQUARINGS 6 /* the first round's power is 2 to this */
#define FIRST_SQUARINGS_IN_PIPELINE 4
#define FIRST_BLUR 0.3 /* of a micro-batch's mean time on a stage */
#define BLUR_FALL 0.6  /* from one round to the next */
#define SWAPS_TRIED 4  /* of each micro-batch's many: a swap runs the whole pipeline, and rarely helps */
#define NEIGHBOURHOODS 6 /* a sample's partner is drawn from all samples, or the nearest half, quarter, ... */
#define IDLE_RANKS_ODDS 4 /* one new group in this many looks for idle ranks, where it could also nest */
#define MERGE_ODDS 4      /* one deal in this many gives all samples to one side */

/* What the parts of a move cost, in the units of Search.effort. */
#define EFFORT_TO_PROPOSE 45.0
#define EFFORT_TO_REPACK_SAMPLE 8.0
#define EFFORT_TO_DEAL_SAMPLE 35.0

typedef enum { TRANSFER, EXCHANGE, TRADE, NEW_GROUP, RELOCATE, DEAL, BORDER, SWAP_PHASES, MOVE_KINDS } MoveKind;

/* How often each kind is tried. Without a pipeline, BORDER gets SWAP_PHASES' share too. */
static const int MOVE_WEIGHTS[MOVE_KINDS] = {
    [TRANSFER] = 4, [EXCHANGE] = 10, [TRADE] = 3, [NEW_GROUP] = 3,
    [RELOCATE] = 2, [DEAL] = 5,      [BORDER] = 4, [SWAP_PHASES] = 1,
};

static MoveKind random_kind(Search *search) {
    int total = 0, kind = 0;
    for (int k = 0; k < MOVE_KINDS; k++) total += MOVE_WEIGHTS[k];
    for (int drawn = random_below(search, total); drawn >= MOVE_WEIGHTS[kind]; kind++) drawn -= MOVE_WEIGHTS[kind];
    return (MoveKind)kind;
}

#define ONE_OF(search, options) ((options)[random_below(search, (int)(sizeof(options) / sizeof(*(options))))])

static int random_sample(Board *board) { return random_below(board->search, board->search->sample_count); }

/* Samples are in order of size, and those of like size trade places most easily. */
static int sample_near(Board *board, int sample) {
    int count = board->search->sample_count, reach = 2 + (count >> random_below(board->search, NEIGHBOURHOODS));
    int low = MAX(sample - reach, 0), high = MIN(sample + reach, count - 1);
    return low + random_below(board->search, high - low + 1);
}

static int free_slot(const Board *board) { return board->free_slots[board->free_count - 1]; }

static void begin(const Board *board, Move *move, int id, int other) {
    move->ids[0] = id;
    move->ids[1] = other;
    move->groups[0] = board->groups[id];
    if (other != NONE) move->groups[1] = board->groups[other];
    move->moved_count = 0;
}

/* Gives a group other ranks and an empty pack. */
static bool give_ranks(Board *board, Group *group, int phase, int first, int degree) {
    if (degree < 1 || first < 0 || first + degree > board->search->ranks) return false;
    *group = empty_group(board->search, phase, first, degree, board->phases[phase].recompute);
    return group->shape != NULL;
}

static void add(const Board *board, Group *group, int sample) {
    pack_add(&group->pack, &board->search->samples[sample], group->degree, 1);
}

static void add_all(const Board *board, Group *group, int id) {
    for (int sample = board->first_sample[id]; sample != NONE; sample = board->next_sample[sample])
        add(board, group, sample);
    board->search->effort += EFFORT_TO_REPACK_SAMPLE * (double)board->groups[id].pack.count;
}

static void cross(const Board *board, Move *move, int sample, int from) {
    pack_add(&move->groups[from].pack, &board->search->samples[sample], move->groups[from].degree, -1);
    add(board, &move->groups[!from], sample);
    move->moved[move->moved_count++] = sample;
}

/* A sample goes to another group, perhaps in exchange for one of its own. */
static bool propose_transfer(Board *board, Move *move, bool exchange) {
    int sample = random_sample(board), other = exchange ? sample_near(board, sample) : random_sample(board);
    if (board->group_of[sample] == board->group_of[other]) return false;
    begin(board, move, board->group_of[sample], board->group_of[other]);
    cross(board, move, sample, 0);
    if (exchange) cross(board, move, other, 1);
    return true;
}

/* Two groups trade ranks. */
static bool propose_trade(Board *board, Move *move) {
    int sample = random_sample(board);
    int id = board->group_of[sample], other = board->group_of[sample_near(board, sample)];
    if (id == other) return false;
    begin(board, move, id, other);
    for (int side = 0; side < 2; side++) {
        const Group *old = &board->groups[move->ids[side]];
        Group *new = &move->groups[side];
        *new = board->groups[move->ids[!side]];
        new->pack = new->degree == old->degree ? old->pack : (Pack){0};
        if (new->degree != old->degree) add_all(board, new, move->ids[side]);
    }
    return true;
}

/* Picks ranks for a new group that holds at least `degree`: idle ones, or in a nested layout those of another. */
static bool find_ranks(Board *board, Group *group, int degree) {
    Search *search = board->search;
    if (search->flat || random_below(search, IDLE_RANKS_ODDS) == 0) {
        int phase = random_below(search, board->phase_count), first = random_below(search, search->ranks), end = first;
        const Cell *cells = cell_at(board, phase, 0);
        if (cells[first].cover) return !search->flat && give_ranks(board, group, phase, first, degree);
        while (first > 0 && !cells[first - 1].cover) first--;
        while (end < search->ranks && !cells[end].cover) end++;
        if (end - first < degree) return false;
        return give_ranks(board, group, phase, first, random_below(search, 2) ? degree : end - first);
    }
    const Group *host = &board->groups[board->group_of[random_sample(board)]];
    static const enum { ON_HOST, AT_ITS_START, AT_ITS_END } places[] = {ON_HOST, ON_HOST, AT_ITS_START, AT_ITS_END};
    int place = ONE_OF(search, places);
    if (place == ON_HOST)
        return host->degree >= degree && give_ranks(board, group, host->phase, host->first, host->degree);
    degree += random_below(search, 1 + MIN(degree, search->node_size));
    int first = place == AT_ITS_START ? host->first : host->first + host->degree - degree;
    return give_ranks(board, group, host->phase, first, degree);
}

/* A sample leaves for a group of its own. */
static bool propose_new_group(Board *board, Move *move) {
    int sample = random_sample(board);
    begin(board, move, board->group_of[sample], free_slot(board));
    if (!find_ranks(board, &move->groups[1], board->search->samples[sample].min_degree)) return false;
    cross(board, move, sample, 0);
    return true;
}

static int random_step(Board *board) {
    static const int sizes[] = {1, 1, 1, 2, 4};
    int size = ONE_OF(board->search, sizes) * (int)MAX(board->search->problem.fixed_a2a, 1);
    return random_below(board->search, 2) ? size : -size;
}

/* A group moves one of its ends, or goes elsewhere. */
static bool propose_relocation(Board *board, Move *move) {
    static const enum { ELSEWHERE, MOVE_START, MOVE_END } ways[] = {ELSEWHERE, ELSEWHERE, MOVE_START, MOVE_END};
    int id = board->group_of[random_sample(board)], way = ONE_OF(board->search, ways), step = random_step(board);
    const Group *old = &board->groups[id];
    Group *new = &move->groups[0];
    begin(board, move, id, NONE);
    int first = old->first - (way == MOVE_START ? step : 0);
    bool placed = way == ELSEWHERE ? find_ranks(board, new, old->degree)
                                   : give_ranks(board, new, old->phase, first, old->degree + step);
    if (placed) add_all(board, new, id);
    return placed;
}

static bool has_memory(const Search *search, const Group *group, const Sample *sample, int recompute) {
    return sample->memory <= free_memory(search, &group->pack, group->degree, recompute);
}

/* Whether memory sends a sample to the other group. Where recompute could make room, it does so half of the time. */
static bool crowded_out(Search *search, const Sample *sample, const Group *group, const Group *other) {
    if (has_memory(search, group, sample, group->recompute)) return false;
    if (search->one_count || !has_memory(search, group, sample, (int)search->problem.most_recompute)) return true;
    return has_memory(search, other, sample, 0) && random_below(search, 2);
}

/* Deals the samples of both sides anew, at random but toward the given shares of their value. */
static bool deal(Board *board, Move *move, double first_share, double second_share) {
    Search *search = board->search;
    int members[MOST_MOVED], count = 0;
    double total = 0;
    for (int side = 0; side < 2; side++) {
        if (count + board->groups[move->ids[side]].pack.count > MOST_MOVED) return false;
        for (int sample = board->first_sample[move->ids[side]]; sample != NONE; sample = board->next_sample[sample]) {
            int slot = count++;
            for (; slot && members[slot - 1] > sample; slot--) members[slot] = members[slot - 1];
            members[slot] = sample;
            total += search->samples[sample].value;
        }
        move->groups[side].pack = (Pack){0};
    }
    search->effort += EFFORT_TO_DEAL_SAMPLE * count;
    if (first_share + second_share <= 0) return false;
    double room[2] = {total * first_share / (first_share + second_share)};
    room[1] = total - room[0];
    for (int k = 0; k < count; k++) {
        const Sample *own = &search->samples[members[k]];
        int side = room[1] > room[0];
        if (own->value < room[!side]) side = random_share(search) * (room[0] + room[1]) < room[1];
        if (crowded_out(search, own, &move->groups[side], &move->groups[!side])) side = !side;
        add(board, &move->groups[side], members[k]);
        room[side] -= own->value;
        if (board->group_of[members[k]] != move->ids[side]) move->moved[move->moved_count++] = members[k];
    }
    return true;
}

/* How long the group could take without being the last of its phase. */
static double seconds_available(const Board *board, const Group *group) {
    double others = cell_at(board, group->phase, group->first)->seconds - group->seconds;
    return MAX(board->phases[group->phase].seconds - others, 0.0);
}

/* Two groups pool their samples and deal them again, or one takes them all. */
static bool propose_deal(Board *board, Move *move) {
    int sample = random_sample(board);
    int id = board->group_of[sample], other = board->group_of[sample_near(board, sample)];
    if (id == other) return false;
    begin(board, move, id, other);
    const Group *a = &board->groups[id], *b = &board->groups[other];
    double kept = random_below(board->search, MERGE_ODDS) ? seconds_available(board, b) : 0;
    return deal(board, move, a->degree * seconds_available(board, a), b->degree * kept);
}

/* Neighbours move the border between them or merge, or a group splits. */
static bool propose_border(Board *board, Move *move) {
    Search *search = board->search;
    static const enum { SPLIT, REDRAW, MERGE, NUDGE } ways[] = {SPLIT, REDRAW, MERGE, NUDGE};
    int id = board->group_of[random_sample(board)];
    const Group *a = &board->groups[id];
    int other = cell_at(board, a->phase, a->first + a->degree)->head, way = ONE_OF(search, ways);
    while (other != NONE && board->next_group[other] != NONE && random_below(search, 2))
        other = board->next_group[other];
    if (other == NONE || way == SPLIT) other = free_slot(board);
    const Group *b = board->groups[other].pack.count ? &board->groups[other] : a;
    int width = b == a ? a->degree : a->degree + b->degree;
    int border = b == a || way == REDRAW ? random_below(search, width) + (b != a) : a->degree + random_step(board);
    if (way == MERGE) border = width;
    begin(board, move, id, other);
    if (width == 1 || border > width) return false;
    if (!give_ranks(board, &move->groups[0], a->phase, a->first, border)) return false;
    if (border == width) return b != a && deal(board, move, 1, 0) && !move->groups[1].pack.count;
    return give_ranks(board, &move->groups[1], a->phase, a->first + border, width - border) &&
           deal(board, move, border * seconds_available(board, a), (width - border) * seconds_available(board, b));
}

static bool propose(Board *board, Move *move, MoveKind kind) {
    switch (kind) {
    case TRANSFER: return propose_transfer(board, move, false);
    case EXCHANGE: return propose_transfer(board, move, true);
    case TRADE: return propose_trade(board, move);
    case NEW_GROUP: return propose_new_group(board, move);
    case RELOCATE: return propose_relocation(board, move);
    case DEAL: return propose_deal(board, move);
    default: return propose_border(board, move);
    }
}

static void step(Board *board, double allowance) {
    Search *search = board->search;
    Move move;
    MoveKind kind = random_kind(search);
    search->effort += EFFORT_TO_PROPOSE;
    if (kind == SWAP_PHASES && board->passes) {
        if (search->problem.layers && random_below(search, board->phase_count) >= SWAPS_TRIED) return;
        int place = random_below(search, board->phase_count);
        try_swapping_phases(board, place, random_below(search, board->phase_count), allowance);
    } else if (propose(board, &move, kind)) {
        try_move(board, &move, allowance);
    }
}

/* Replaces the layout with the fastest that it meets. `heat` is how much worse a move may make it at first, as a
 * share of one group's part in the step. */
void anneal(Search *search, Layout *layout, double effort, double heat, Judge judge) {
    Block *mark = search->scratch->newest;
    Layout trial = new_layout(search);
    Board board = new_board(search, layout, judge);
    double hottest = heat * layout->seconds / layout->group_count;
    double blur = board.passes && judge == BY_SLOPE ? FIRST_BLUR * layout->seconds / board.phase_count : 0;
    for (int round = 0; round < ROUNDS; round++) {
        board.blur = blur;
        blur *= BLUR_FALL;
        set_power(&board, (board.passes ? FIRST_SQUARINGS_IN_PIPELINE : FIRST_SQUARINGS) + round);
        double end = search->effort + effort / ROUNDS, start = search->effort;
        while (search->effort < end) {
            double left = 1 - (round + (search->effort - start) / (end - start)) / ROUNDS;
            step(&board, hottest * left * left * random_share(search));
        }
        if (round < ROUNDS - SAVED_ROUNDS) continue;
        save_board(&board, &trial);
        if (trial.seconds < layout->seconds) copy_layout(search, layout, &trial);
    }
    release(search->scratch, mark);
}
