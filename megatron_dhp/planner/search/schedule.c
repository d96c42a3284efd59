/* The order of passes in Megatron's 1F1B schedule, plain or interleaved, as in timing.py. */
#include "search.h"

/* Lists each pass after every pass that it waits for. `batches` is a multiple of micro_batch_multiple. */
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
                done[batch]++;
                (*passes)[count++] = (Pass){batch, stage, (backward ? 2.0 : 1.0) / 3 / chunks};
            }
        }
    }
    return count;
}
