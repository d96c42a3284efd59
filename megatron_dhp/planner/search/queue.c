/* Finds the largest waiting sample that fits a gap. A place is an index into `members`. */
#include "search.h"

Queue new_queue(Search *search, const int *members, int count) {
    Queue queue = {.samples = search->samples, .members = members, .count = count};
    queue.least_work = NEW(search->scratch, double, count);
    queue.memory = NEW(search->scratch, int64_t, count);
    queue.bits = NEW(search->scratch, uint64_t, count / 64 + 1);
    queue.busy = NEW(search->scratch, uint64_t, count / 64 / 64 + 1);
    for (int place = 0; place < count; place++) {
        double work = search->samples[members[place]].work;
        queue.least_work[place] = place ? MIN(work, queue.least_work[place - 1]) : work;
        queue.memory[place] = search->samples[members[place]].memory;
        queue_return(&queue, place);
    }
    return queue;
}

static inline uint64_t bit(int number) { return (uint64_t)1 << (number % 64); }
static inline int lowest_bit(int word, uint64_t bits) { return 64 * word + __builtin_ctzll(bits); }
static inline int highest_bit(int word, uint64_t bits) { return 64 * word + 63 - __builtin_clzll(bits); }

int queue_next(const Queue *queue, int place) {
    if (place >= queue->count) return queue->count;
    int word = place / 64, block = word / 64;
    uint64_t bits = queue->bits[word] & -bit(place);
    if (bits) return lowest_bit(word, bits);
    uint64_t busy = queue->busy[block] & (-bit(word) << 1);
    while (!busy && block < queue->count / 64 / 64) busy = queue->busy[++block];
    if (!busy) return queue->count;
    word = lowest_bit(block, busy);
    return lowest_bit(word, queue->bits[word]);
}

int queue_last(const Queue *queue) {
    for (int block = queue->count / 64 / 64; block >= 0; block--) {
        if (!queue->busy[block]) continue;
        int word = highest_bit(block, queue->busy[block]);
        return highest_bit(word, queue->bits[word]);
    }
    return NONE;
}

int queue_next_size(const Queue *queue, int place) {
    int next_size = queue->samples[queue->members[place++]].next_size, end = queue->count;
    while (place < end) {
        int middle = (place + end) / 2;
        if (queue->members[middle] >= next_size)
            end = middle;
        else
            place = middle + 1;
    }
    return place;
}

static inline bool within(const Queue *queue, int place, int64_t memory, double work) {
    return queue->memory[place] <= memory && queue->least_work[place] <= work;
}

int queue_find(const Queue *queue, int place, int64_t memory, double work) {
    int end = queue->count;
    if (place >= end || !within(queue, end - 1, memory, work)) return queue->count;
    if (within(queue, place, memory, work)) end = place; /* as it mostly is while a pack has room */
    while (place < end) {
        int middle = (place + end) / 2;
        if (within(queue, middle, memory, work))
            end = middle;
        else
            place = middle + 1;
    }
    return queue_next(queue, place);
}

void queue_take(Queue *queue, int place) {
    int word = place / 64;
    if (!(queue->bits[word] &= ~bit(place))) queue->busy[word / 64] &= ~bit(word);
    queue->left--;
}

void queue_return(Queue *queue, int place) {
    int word = place / 64;
    queue->bits[word] |= bit(place);
    queue->busy[word / 64] |= bit(word);
    queue->left++;
}
