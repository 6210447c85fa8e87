// Runs the threads of a translated kernel one at a time, each until it has to wait for others.

#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef float f32;
typedef double f64;
typedef union { u8 u8; u16 u16; u32 u32; u64 u64; s8 s8; s16 s16; s32 s32; s64 s64; f32 f32; f64 f64; } Word;

enum { LANES = 32, GARBAGE = 0xFF, MOST_POLLS = 1000000 };
enum Wait { FOR_WARP, FOR_BLOCK, ENDED };
enum Fault { NONE, OUTSIDE_TENSORS, OUTSIDE_SHARED, MISALIGNED, DIVERGED, STUCK, LATE };  // as in launcher.py

typedef struct { int resume; Word fetched[4], r[REGISTERS]; } Thread;
typedef struct { u32 x, y, z; int has_polled, has_ended; u8 *shared; Thread *threads; } Block;
typedef struct {
    s64 grid[3], threads, shared_bytes, is_cooperative, is_reversed, num_tensors;
    f64 deadline;
    u64 *bounds;  // where each tensor's storage starts and ends
    Word *parameters;
    s64 line;  // of the PTX, at a fault
} Launch;

static Launch *launch;
static jmp_buf on_fault;
static enum Wait run_thread(Block *block, Thread *warp, u32 id);

#define WAIT(reason, place) warp[lane].resume = place; return reason; case place:

static void *fail(enum Fault fault, int line) {
    launch->line = line;
    longjmp(on_fault, fault);
}

static void *in_global(u64 address, int size, int line) {
    if (address % size) fail(MISALIGNED, line);
    for (u64 *pair = launch->bounds; pair < launch->bounds + 2 * launch->num_tensors; pair += 2)
        if (pair[0] <= address && address + size <= pair[1]) return (void *)address;
    return fail(OUTSIDE_TENSORS, line);
}

static void *in_shared(Block *block, u32 address, int size, int line) {
    if (address % size) fail(MISALIGNED, line);
    return (s64)address + size <= launch->shared_bytes ? block->shared + address : fail(OUTSIDE_SHARED, line);
}

static f32 from_bf16(u16 bits) { return ((Word){.u32 = (u32)bits << 16}).f32; }

static u16 to_bf16(f32 value) {
    u32 bits = ((Word){.f32 = value}).u32;
    return isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static f64 clamped(f64 value, f64 least, f64 most) { return isnan(value) ? 0 : fmin(fmax(value, least), most); }

static u32 permuted(u32 low, u32 high, u32 picks) {
    u32 result = 0;
    for (int place = 0; place < 4; place++, picks >>= 4) {
        s8 byte = ((u64)high << 32 | low) >> 8 * (picks & 7);
        result |= (u32)(u8)(picks & 8 ? byte >> 7 : byte) << 8 * place;
    }
    return result;
}

// One of the two 16-bit entries that a lane holds of an 8 by 8 matrix, whose rows eight lanes point to.
static u16 *matrix_entry(Block *block, Thread *rows, int pointer, int offset, int lane, int half, int is_transposed, int line) {
    int row = lane / 4, column = lane % 4 * 2 + half;
    u16 *entries = in_shared(block, rows[is_transposed ? column : row].r[pointer].u32 + offset, 16, line);
    return entries + (is_transposed ? row : column);
}

static f32 bf16_product(u32 pair, u32 other) {
    return from_bf16(pair) * from_bf16(other) + from_bf16(pair >> 16) * from_bf16(other >> 16);
}

static s64 in_order(s64 turn, s64 count) { return launch->is_reversed ? count - 1 - turn : turn; }

static enum Wait run_warp(Block *block, int number) {
    enum Wait common = FOR_WARP;
    while (common == FOR_WARP)
        for (int turn = 0; turn < LANES; turn++) {
            enum Wait own = run_thread(block, block->threads + number * LANES, number * LANES + in_order(turn, LANES));
            if (turn && own != common) fail(DIVERGED, 0);
            common = own;
        }
    return common;
}

// Until it ends, or has looked whether the other blocks have arrived.
static void run_block(Block *block) {
    int warps = launch->threads / LANES;
    for (block->has_polled = 0; !block->has_polled && !block->has_ended;) {
        if (time(NULL) > launch->deadline) fail(LATE, 0);
        int ended = 0;
        for (int turn = 0; turn < warps; turn++) ended += run_warp(block, in_order(turn, warps)) == ENDED;
        if (ended % warps) fail(DIVERGED, 0);
        block->has_ended = ended;
    }
}

static void start_block(Block *block, s64 number) {
    block->x = number % launch->grid[0];
    block->y = number / launch->grid[0] % launch->grid[1];
    block->z = number / launch->grid[0] / launch->grid[1];
    block->has_ended = 0;
    memset(block->shared, GARBAGE, launch->shared_bytes);
    for (int id = 0; id < launch->threads; id++) block->threads[id].resume = 0;
}

static void run_grid(Block *blocks, s64 resident, s64 count) {
    for (s64 first = 0; first < count; first += resident) {
        for (s64 turn = 0; turn < resident; turn++) start_block(blocks + turn, in_order(first + turn, count));
        for (s64 ended = 0, polls = 0; ended < resident; polls++) {
            if (polls > MOST_POLLS) fail(STUCK, 0);
            ended = 0;
            for (Block *block = blocks; block < blocks + resident; block++) {
                run_block(block);
                ended += block->has_ended > 0;
            }
        }
    }
}

int run(Launch *given) {
    launch = given;
    s64 count = launch->grid[0] * launch->grid[1] * launch->grid[2], resident = launch->is_cooperative ? count : 1;
    Block *blocks = calloc(resident, sizeof(Block));
    for (Block *block = blocks; block < blocks + resident; block++) {
        block->shared = malloc(launch->shared_bytes);
        block->threads = malloc(launch->threads * sizeof(Thread));
    }
    int fault = setjmp(on_fault);
    if (!fault) run_grid(blocks, resident, count);
    for (Block *block = blocks; block < blocks + resident; block++) free(block->shared), free(block->threads);
    free(blocks);
    return fault;
}
