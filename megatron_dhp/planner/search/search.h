/* The search behind the default and static solvers. docs/planner.md explains the method.
 *
 * Every rank must find the same plan. So the search counts its effort and never reads a clock, draws from its own
 * seeded generator, sorts by total orders, and uses only arithmetic that IEEE 754 rounds one way (build it with
 * -ffp-contract=off, and call no exp, log or pow).
 *
 * Ranks are numbered so that each node's are consecutive, and a group is a run of consecutive ranks.
 */
#ifndef DHP_SEARCH_H
#define DHP_SEARCH_H

#include <math.h>
#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define NONE (-1)

/* native.py mirrors this struct. The fields are those of Problem and CostModel, with 0 for None unless it says
 * otherwise. */
typedef struct {
    int64_t ranks, max_tokens_per_rank, kv_heads, pipeline_stages, virtual_stages, micro_batch_multiple;
    int64_t lock_step, sync_ends, pack_multiple, max_a2a, fixed_a2a, static_degree, layers, most_recompute;
    double seconds_per_micro_batch, seconds_per_token, seconds_per_token_squared, seconds_per_hop;
    double ring_bytes_per_token, a2a_bytes_per_token, bytes_per_second_within_node, bytes_per_second_between_nodes;
    double seconds_per_vision_token, seconds_per_patch, seconds_per_sample;
    double ring_overlap, patches_per_frame, tokens_per_patch;
    double seconds_per_supervised_token, encoder_backward_share, recompute_seconds_per_token;
    double ring_seconds_per_token, a2a_seconds_per_token, exchange_seconds_per_token;
    double exchange_tokens_per_key;                                   /* negative for None */
    double recomputed_memory_share, recomputed_memory_share_with_a2a; /* the first stands in for None */
    double window_tokens, seconds_per_windowed_square, halo_bytes_per_token;
    double state_bytes_per_sample, seconds_per_token_in_group, tokens_per_sample_in_group;
    const int64_t *stage_layers; /* NULL if it is empty */
} Problem;

typedef struct {
    int id;         /* its place in the caller's batch */
    int min_degree; /* the smallest group that holds it, under the most recompute */
    int next_size;  /* the first later sample that takes other memory or other tokens */
    int64_t tokens, vision, patches, supervised;
    int64_t pieces; /* over 1 in a UnitSize */
    double density; /* under 1 there */
    int64_t charge; /* its patches' memory, in tokens */
    int64_t memory; /* tokens plus charge */
    int64_t states; /* its further memory on every rank of a group of two or more */
    int64_t halo;   /* the keys of its windows that a ring's member receives */
    double windows; /* what stands for its length squared in a layer with a window */
    double work;    /* rank-seconds of compute alone */
    double value;   /* rank-seconds in a full group of the shape that suits it best */
} Sample;

/* Sums over the samples of a group, padded for its degree. */
typedef struct {
    int64_t count, pieces, rows, charge, vision, patches, supervised, halo;
    double squares, windows;
} Pack;

/* One way to cut a group into a2a sets and a ring, and to run that ring. */
typedef struct {
    int a2a;
    bool one_exchange;
    double latency, exposed_per_row;       /* what attention never hides */
    double per_sample, per_halo_row;       /* nor these: delta nets' states, and windows' keys */
    double hops, transfer_per_row, hiding; /* transfers, each behind this share of attention */
    double saving, keys_per_row;           /* the memory of a row that recompute can free, and that gathered keys add */
} Cut;

/* A degree, with the cuts that are allowed and what they cost where the group lies. */
typedef struct {
    int degree, cut_count;
    double share; /* 1 / degree */
    Cut cuts[];
} Shape;

typedef struct {
    int phase, first, degree; /* it runs on ranks [first, first + degree) */
    int recompute;            /* its micro-batch's count where ranks must agree; NONE for the least that fits */
    const Shape *shape;
    Pack pack;
    double seconds; /* infinite if the pack does not fit */
    double again;   /* the part of them that is recompute */
} Group;

/* How a group runs. */
typedef struct {
    const Cut *cut; /* NULL if the pack does not fit */
    int recompute;
} Setting;

/* A time, with the parts of it that are not spread over a pipeline as the layers' work is. */
typedef struct {
    double seconds, again, encoder, head;
} Parts;

/* A step as phases that follow one another. In a flat layout a phase is one micro-batch. Otherwise groups of a phase
 * may share ranks if one's lie inside the other's: run from wide to narrow, such groups never wait for each other,
 * so a rank's time is the sum of its groups' times. */
typedef struct {
    int phase_count, group_count;
    Group *groups; /* none is empty, so there are no more groups than samples */
    int *group_of; /* by sample */
    double seconds;
} Layout;

/* A forward or backward pass of a micro-batch through one chunk of the model. */
typedef struct {
    int batch, stage;
    Parts share; /* of a group's time, and what each part's share differs from that */
} Pass;

typedef struct Block Block;

typedef struct {
    Block *newest;
    jmp_buf exhausted;
} Arena;

typedef struct {
    Problem problem;
    int ranks, sample_count;
    Sample *samples; /* by falling memory */
    double total_work, total_value;
    bool flat;      /* ranks cannot run ahead of each other, so each phase must be one micro-batch */
    bool one_count; /* the groups of a micro-batch recompute alike */
    int *node_end;  /* by rank: the first rank of the next node */
    int node_size;  /* of the largest node */
    int a2a_count;  /* the a2a sizes that are allowed, rising */
    int *a2a_sizes;
    const Shape **shapes; /* built on first use */
    uint64_t random;
    double effort; /* spent so far, in steps of about a nanosecond */
    Arena *lasting, *scratch;
} Search;

/* How to build a layout. The search tries many. */
typedef struct {
    bool flat;
    bool level;       /* micro-batches are few and full even in a pipeline, as virtual stages can prefer */
    int unit;         /* degrees divide it or are multiples of it */
    double stretch;   /* the target time, over the ideal */
    double tolerance; /* the share by which a sample may be slower in another's group than at its best */
    double noise;     /* on the scores of groups */
    double size;      /* of a flat layout's micro-batches, over the usual */
    double rise, fall; /* how steeply a pipeline's micro-batches grow and shrink, over the usual */
    double floor;      /* its first micro-batch's time, over a micro-batch's fixed cost */
    int crowding;      /* the recomputed layers that a flat layout may spend on fuller packs */
    double descent;    /* above full memory, a pipeline's time over the one before it, at most; 0 keeps within it */
    int reach;         /* where groups recompute alike, the count lets the largest sample run on this many ranks */
} Recipe;

/* How annealing judges a move in a pipeline. */
typedef enum {
    BY_PHASE, /* it runs the pipeline, with one time for each micro-batch */
    BY_SLOPE, /* it trusts a blurred run's slopes for several moves: the quickest, and it can shift a whole ramp */
    BY_RANK,  /* it runs the pipeline of every rank: the truest, and the slowest */
} Judge;

/* The samples that still wait for a group, by falling memory. */
typedef struct {
    const Sample *samples;
    const int *members;
    int count, left;
    int64_t *memory;    /* of each member */
    double *least_work; /* over members up to this one */
    uint64_t *bits;     /* one for each place that waits */
    uint64_t *busy;     /* one for each word of `bits` that is not 0, so that a search leaps over taken places */
} Queue;

/* arena.c */
void *allocate(Arena *arena, size_t count, size_t size); /* zeroed; jumps to `exhausted` on failure */
void release(Arena *arena, Block *kept);                 /* frees all that is newer than `kept` */
#define NEW(arena, type, count) ((type *)allocate(arena, (size_t)(count), sizeof(type)))

/* cost.c */
void prepare(Search *search, const int64_t *node_of, const int64_t *sizes, const double *density);
const Shape *shape_at(Search *search, int first, int degree); /* NULL if no group may have this degree */
Setting price(const Search *search, Group *group);             /* sets its time, at the cheapest setting */
int recompute_needed(const Search *search, Group group);       /* by that setting; the most if there is none */
Parts parts_of(const Search *search, const Group *group);
bool fits_without_recompute(const Search *search, const Pack *pack, int degree);
int64_t free_memory(const Search *search, const Pack *pack, int degree, int recompute); /* over all its ranks */
int degree_under(const Search *search, const Sample *sample, int recompute); /* no fewer ranks hold the sample */

/* queue.c */
Queue new_queue(Search *search, const int *members, int count);
int queue_next(const Queue *queue, int place); /* the first waiting place from here on, or `count` */
int queue_last(const Queue *queue);
int queue_find(const Queue *queue, int place, int64_t memory, double work); /* the first that may be within both */
int queue_next_size(const Queue *queue, int place); /* the first later place, waiting or not, of another size */
void queue_take(Queue *queue, int place);
void queue_return(Queue *queue, int place);

/* layout.c */
Layout new_layout(Search *search);
void copy_layout(const Search *search, Layout *to, const Layout *from);
void reach_multiple(Search *search, Layout *layout, bool shortest_first);
void agree_on_recompute(Search *search, Layout *layout);
void sort_by(Search *search, int *order, int count, const int *keys, int limit);
int number_micro_batches(Search *search, const Layout *layout, int *batch_of, int *order);
int schedule_passes(Search *search, int batches, Pass **passes);
double step_seconds(Search *search, const Layout *layout);

/* level.c */
void level_packs(Search *search, Layout *layout);

/* static.c */
void try_static_layouts(Search *search, Layout *best, bool only_given_degree);

/* build.c */
bool build_layout(Search *search, const Recipe *recipe, Layout *layout);

/* lanes.c */
double effort_to_run_lanes(const Search *search, int phases);

/* anneal.c */
void anneal(Search *search, Layout *layout, double effort, double heat, Judge judge);

/* Its shape is NULL if no group may have this degree. */
static inline Group empty_group(Search *search, int phase, int first, int degree, int recompute) {
    return (Group){phase, first, degree, recompute, shape_at(search, first, degree), {0}, 0, 0};
}

static inline double pass_seconds(const Pass *pass, const Parts *parts) {
    const Parts *share = &pass->share;
    return share->seconds * parts->seconds + share->again * parts->again +
           (share->encoder * parts->encoder + share->head * parts->head);
}

static inline void pack_add(Pack *pack, const Sample *sample, int degree, int sign) {
    uint32_t chunks = 2 * (uint32_t)degree;
    int64_t pieces = sample->pieces;
    int64_t rows = degree == 1 ? sample->tokens : 2 * (pieces + (uint32_t)(sample->tokens - pieces) / chunks);
    double padded = (double)(rows * degree), square = padded * padded;
    if (pieces > 1) square = ceil(square * sample->density); /* whole numbers leave a sum as they found it */
    pack->count += sign;
    pack->pieces += sign * pieces;
    pack->rows += sign * rows;
    pack->charge += sign * (sample->charge + (degree > 1) * degree * sample->states);
    pack->vision += sign * sample->vision;
    pack->patches += sign * sample->patches;
    pack->supervised += sign * sample->supervised;
    pack->halo += sign * sample->halo;
    pack->squares += sign * square;
    pack->windows += sign * sample->windows;
}

static inline int64_t round_up(int64_t value, int64_t multiple) {
    return multiple == 1 ? value : (value + multiple - 1) / multiple * multiple;
}

/* C leaves the order of operands open, so no expression may draw twice. */
static inline uint32_t random_bits(Search *search) {
    search->random = search->random * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(search->random >> 32);
}

static inline int random_below(Search *search, int limit) {
    return (int)(((uint64_t)random_bits(search) * (uint64_t)limit) >> 32);
}

static inline double random_share(Search *search) { return random_bits(search) / 4294967296.0; }

#endif
