/* Turns a layout into micro-batches, and times it exactly as timing.py does. */
#include <string.h>

#include "search.h"

Layout new_layout(Search *search) {
    return (Layout){
        .groups = NEW(search->scratch, Group, search->sample_count),
        .group_of = NEW(search->scratch, int, search->sample_count),
        .seconds = INFINITY,
    };
}

void copy_layout(const Search *search, Layout *to, const Layout *from) {
    memcpy(to->groups, from->groups, (size_t)from->group_count * sizeof(Group));
    memcpy(to->group_of, from->group_of, (size_t)search->sample_count * sizeof(int));
    to->phase_count = from->phase_count;
    to->group_count = from->group_count;
    to->seconds = from->seconds;
}

/* Puts a new phase after this one, with every second sample of it. */
static void halve_phase(Search *search, Layout *layout, int phase) {
    Block *mark = search->scratch->newest;
    int count = layout->group_count, seen = 0;
    int *twin = NEW(search->scratch, int, count);
    for (int g = 0; g < count; g++) layout->groups[g].phase += layout->groups[g].phase > phase;
    for (int sample = 0; sample < search->sample_count; sample++) {
        int g = layout->group_of[sample];
        Group *group = &layout->groups[g];
        if (group->phase != phase || seen++ % 2 == 0) continue;
        if (group->pack.count == 1 && !twin[g]) {
            group->phase++;
        } else if (group->pack.count > 1) {
            if (!twin[g]) {
                twin[g] = layout->group_count++;
                layout->groups[twin[g]] = *group;
                layout->groups[twin[g]].phase++;
                layout->groups[twin[g]].pack = (Pack){0};
            }
            Group *other = &layout->groups[twin[g]];
            pack_add(&group->pack, &search->samples[sample], group->degree, -1);
            pack_add(&other->pack, &search->samples[sample], group->degree, 1);
            price(search, group);
            price(search, other);
            layout->group_of[sample] = twin[g];
        }
    }
    layout->phase_count++;
    release(search->scratch, mark);
}

/* Halves a flat layout's longest or shortest phases until their count is a multiple, or each has one sample. */
void reach_multiple(Search *search, Layout *layout, bool shortest_first) {
    while (layout->phase_count % search->problem.micro_batch_multiple) {
        Block *mark = search->scratch->newest;
        int64_t *samples = NEW(search->scratch, int64_t, layout->phase_count);
        const Group *chosen = NULL, *end = layout->groups + layout->group_count;
        for (const Group *group = layout->groups; group < end; group++) samples[group->phase] += group->pack.count;
        for (const Group *group = layout->groups; group < end; group++)
            if (samples[group->phase] > 1 && (!chosen || (group->seconds < chosen->seconds) == shortest_first))
                chosen = group;
        release(search->scratch, mark);
        if (!chosen) return;
        halve_phase(search, layout, chosen->phase);
        search->effort += 10.0 * search->sample_count;
    }
}

/* Where a micro-batch's groups recompute alike, gives each the least count that suits them all. */
void agree_on_recompute(Search *search, Layout *layout) {
    if (!search->one_count) return;
    Block *mark = search->scratch->newest;
    int *counts = NEW(search->scratch, int, layout->phase_count);
    Group *end = layout->groups + layout->group_count;
    for (Group *group = layout->groups; group < end; group++) {
        int needed = recompute_needed(search, *group);
        counts[group->phase] = MAX(counts[group->phase], needed);
    }
    for (Group *group = layout->groups; group < end; group++) {
        group->recompute = counts[group->phase];
        price(search, group);
    }
    search->effort += 60.0 * layout->group_count;
    release(search->scratch, mark);
}

/* A stable counting sort of `order` by `keys`, which lie in [0, limit). */
void sort_by(Search *search, int *order, int count, const int *keys, int limit) {
    int *starts = NEW(search->scratch, int, limit + 1), *sorted = NEW(search->scratch, int, count);
    for (int k = 0; k < count; k++) starts[keys[k] + 1]++;
    for (int key = 0; key < limit; key++) starts[key + 1] += starts[key];
    for (int k = 0; k < count; k++) sorted[starts[keys[order[k]]]++] = order[k];
    memcpy(order, sorted, (size_t)count * sizeof(int));
}

/* Gives each group its micro-batch, lists the groups by micro-batch in `order`, and returns how many there are. */
int number_micro_batches(Search *search, const Layout *layout, int *batch_of, int *order) {
    Block *mark = search->scratch->newest;
    int count = layout->group_count, batches = 0;
    int *keys = NEW(search->scratch, int, count), *taken = NEW(search->scratch, int, search->ranks);
    for (int g = 0; g < count; g++) order[g] = g, keys[g] = search->ranks - layout->groups[g].degree;
    sort_by(search, order, count, keys, search->ranks);
    for (int g = 0; g < count; g++) keys[g] = layout->groups[g].phase;
    sort_by(search, order, count, keys, layout->phase_count);
    for (int k = 0; k < count; k++) {
        const Group *group = &layout->groups[order[k]];
        int batch = 0;
        if (search->flat) {
            batch = k && group->phase == layout->groups[order[k - 1]].phase ? batches - 1 : batches;
        } else {
            for (int rank = group->first; rank < group->first + group->degree; rank++) batch = MAX(batch, taken[rank]);
            for (int rank = group->first; rank < group->first + group->degree; rank++) taken[rank] = batch + 1;
        }
        batch_of[order[k]] = batch;
        batches = MAX(batches, batch + 1);
    }
    /* A rank that must run the last micro-batch anyway had better bring its last group than a filler. */
    for (int g = 0; g < count && search->problem.sync_ends && !search->flat; g++) {
        const Group *group = &layout->groups[g];
        bool last = batch_of[g] > 0;
        for (int rank = group->first; rank < group->first + group->degree; rank++)
            last = last && taken[rank] == batch_of[g] + 1;
        if (last) batch_of[g] = batches - 1;
    }
    sort_by(search, order, count, batch_of, batches);
    release(search->scratch, mark);
    return batches;
}

/* As pass_shares in timing.py. */
static Parts pass_share(const Problem *p, int chunk, int chunks, bool backward) {
    double direction = (backward ? 2.0 : 1.0) / 3;
    if (!p->stage_layers) return (Parts){.seconds = direction / chunks, .again = (backward - direction) / chunks};
    int stages = (int)p->pipeline_stages;
    double layers = (double)p->stage_layers[chunk % stages] / (double)p->layers / (chunks / stages);
    double share = direction * layers, encoder = backward ? p->encoder_backward_share : 1 - p->encoder_backward_share;
    return (Parts){
        .seconds = share,
        .again = backward * layers - share,
        .encoder = (chunk == 0) * encoder - share,
        .head = (chunk == chunks - 1) * direction - share,
    };
}

/* The passes of Megatron's 1F1B schedule, plain or interleaved, each after every pass that it waits for. `batches` is
 * a multiple of micro_batch_multiple. */
int schedule_passes(Search *search, int batches, Pass **passes) {
    const Problem *p = &search->problem;
    int stages = (int)p->pipeline_stages, virtuals = stages > 1 ? (int)p->virtual_stages : 1;
    int chunks = stages * virtuals, turns = batches * virtuals, count = 0;
    int wave = (int)MAX(p->micro_batch_multiple, stages);
    int *position = NEW(search->scratch, int, stages), *done = NEW(search->scratch, int, batches);
    *passes = NEW(search->scratch, Pass, 2 * (size_t)turns * (size_t)stages);
    for (int before = NONE; count > before;) {
        before = count;
        for (int stage = 0; stage < stages; stage++) {
            int later = stages - 1 - stage;
            int warmup = MIN(virtuals == 1 ? later : 2 * later + (virtuals - 1) * wave, turns);
            for (; position[stage] < 2 * turns; position[stage]++) {
                int steady = position[stage] - warmup;
                bool draining = steady >= 2 * (turns - warmup), backward = draining || (steady > 0 && steady % 2);
                int turn = steady < 0 ? position[stage]
                           : draining ? position[stage] - turns
                                      : steady / 2 + (backward ? 0 : warmup);
                int first = turn / (wave * virtuals) * wave, width = MIN(wave, batches - first);
                int batch = first + (turn - first * virtuals) % width, lap = (turn - first * virtuals) / width;
                if (done[batch] != (backward ? chunks + lap * stages + later : lap * stages + stage)) break;
                int chunk = backward ? 2 * chunks - 1 - done[batch] : done[batch];
                done[batch]++;
                (*passes)[count++] = (Pass){batch, stage, pass_share(p, chunk, chunks, backward)};
            }
        }
    }
    return count;
}

double step_seconds(Search *search, const Layout *layout) {
    const Problem *p = &search->problem;
    Block *mark = search->scratch->newest;
    size_t ranks = (size_t)search->ranks;
    int *batch_of = NEW(search->scratch, int, layout->group_count);
    int *order = NEW(search->scratch, int, layout->group_count);
    int real = number_micro_batches(search, layout, batch_of, order);
    int batches = (int)round_up(real, p->micro_batch_multiple);
    int *starts = NEW(search->scratch, int, batches + 1);
    for (int g = 0; g < layout->group_count; g++) starts[batch_of[g] + 1]++;
    for (int batch = 0; batch < batches; batch++) starts[batch + 1] += starts[batch];
    Parts *parts = NEW(search->scratch, Parts, layout->group_count);
    for (int k = 0; k < layout->group_count; k++) parts[k] = parts_of(search, &layout->groups[order[k]]);
    Pass *passes;
    int pass_count = schedule_passes(search, batches, &passes);
    bool piped = p->pipeline_stages > 1;
    double *clocks = NEW(search->scratch, double, (size_t)p->pipeline_stages * ranks);
    double *arrivals = piped ? NEW(search->scratch, double, (size_t)batches * ranks) : NULL;
    double *ready = NEW(search->scratch, double, ranks), end = 0;
    for (const Pass *pass = passes; pass < passes + pass_count; pass++) {
        double *clock = clocks + (size_t)pass->stage * ranks, latest = 0;
        double *arrival = piped ? arrivals + (size_t)pass->batch * ranks : clock;
        for (size_t rank = 0; rank < ranks; rank++) ready[rank] = MAX(clock[rank], arrival[rank]);
        for (size_t rank = 0; rank < ranks && p->lock_step; rank++) latest = MAX(latest, ready[rank]);
        if (pass->batch >= real || (p->sync_ends && (pass->batch == 0 || pass->batch == batches - 1)))
            for (size_t rank = 0; rank < ranks; rank++)
                clock[rank] = MAX(ready[rank], latest) + pass->share.seconds * p->seconds_per_micro_batch;
        for (int k = starts[pass->batch]; k < starts[pass->batch + 1]; k++) {
            const Group *group = &layout->groups[order[k]];
            double start = latest;
            for (int rank = group->first; rank < group->first + group->degree; rank++) start = MAX(start, ready[rank]);
            double finish = start + pass_seconds(pass, &parts[k]);
            for (int rank = group->first; rank < group->first + group->degree; rank++) clock[rank] = finish;
        }
        if (piped) memcpy(arrival, clock, ranks * sizeof(double));
    }
    for (size_t k = 0; k < (size_t)p->pipeline_stages * ranks; k++) end = MAX(end, clocks[k]);
    search->effort += 600 + 40.0 * layout->group_count + pass_count * (30 + 3.0 * search->ranks);
    release(search->scratch, mark);
    return end;
}
