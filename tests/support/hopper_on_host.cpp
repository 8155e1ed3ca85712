// This runs a Hopper cluster on the CPU, with its barriers, TMA and wgmma as the PTX manual has them.
//
// It is as unkind as a GPU may be. A thread runs until it must wait, and the order of the warps keeps changing. One
// warp or warpgroup at a time lags, and runs only when nothing else can happen. A load spoils its destination at once,
// and lands only when no other thread can move. A multiply or a store reads shared memory only when it is waited for.
// Shared memory starts as NaN. Proxy fences and register limits are not checked.

#undef _FORTIFY_SOURCE  // which takes a jump to another stack for a fault
#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <random>
#include <string_view>
#include <vector>

#include "hopper_on_host.h"

namespace emulator {

Place here;

namespace {

constexpr u32 MAX_CTAS = 8, MAX_THREADS = 1024, STACK_BYTES = 32768, SMEM_START = 1024, MAX_SMEM_BYTES = 227 * 1024;

// Counts the arrivals at any kind of barrier.
struct Meeting {
    u32 arrived, phase;
};

struct Deferred {
    u32 group;
    std::function<void()> work;
};

// Holds work that is done when it is waited for.
struct Queue {
    std::deque<Deferred> items;
    u32 groups;

    void add(std::function<void()> work) { items.push_back({groups, std::move(work)}); }
    void wait(u32 pending) {
        for (; !items.empty() && items.front().group + pending < groups; items.pop_front()) items.front().work();
    }
};

struct Thread {
    jmp_buf resume;
    bool is_made, is_finished;
    const u32* awaited;  // it waits while this has the value `seen`
    u32 seen;
    u32 offered[2][5], exchanges;  // to the other lanes, in two sets that take turns
    Queue multiplies, stores;
} threads[MAX_CTAS][MAX_THREADS];

struct Barrier {
    u32 phase, arrivals, missing;
    int pending_bytes;
};

struct Cta {
    alignas(1024) unsigned char shared[MAX_SMEM_BYTES];
    Barrier barriers[64];
    Meeting named[16], warps[MAX_THREADS / 32];
    u32 running;
} ctas[MAX_CTAS];

Launch launch;
Meeting cluster_meeting;
u32 faults;
std::deque<std::function<void()>> in_flight;
jmp_buf scheduler;
void (*kernel_body)(void*), *kernel_argument;

Thread& self() { return threads[here.rank][here.thread.x]; }

// A fault ends the launch.
void check(bool condition, const char* fault) {
    if (condition) return;
    std::fprintf(stderr, "CTA %u, thread %u: %s\n", here.cta.x, here.thread.x, fault);
    ++faults, _longjmp(scheduler, 1);
}

void wait_while(const u32& value, u32 seen) {
    if (value != seen) return;
    self().awaited = &value, self().seen = seen;
    if (!_setjmp(self().resume)) _longjmp(scheduler, 1);
}

void open_if_complete(Meeting& meeting, u32 count) {
    if (meeting.arrived && meeting.arrived >= count) meeting.arrived = 0, ++meeting.phase;
}

void meet(Meeting& meeting, u32 count) {
    const u32 phase = meeting.phase;
    ++meeting.arrived, open_if_complete(meeting, count);
    wait_while(meeting.phase, phase);
}

u32 running_in_cluster() {
    u32 count = 0;
    for (u32 rank = 0; rank < launch.cluster; ++rank) count += ctas[rank].running;
    return count;
}

void thread_main() {
    while (true) {
        kernel_body(kernel_argument);
        check(self().stores.items.empty() && self().multiplies.items.empty(), "it left with work in flight");
        self().is_finished = true, --ctas[here.rank].running;
        open_if_complete(ctas[here.rank].named[0], ctas[here.rank].running);
        open_if_complete(cluster_meeting, running_in_cluster());
        if (!_setjmp(self().resume)) _longjmp(scheduler, 1);
    }
}

// Only making a stack needs ucontext, whose every switch is a system call.
[[gnu::noinline]] void resume(Thread& thread) {
    static char stacks[MAX_CTAS][MAX_THREADS][STACK_BYTES];
    if (_setjmp(scheduler)) return;
    if (thread.is_made) _longjmp(thread.resume, 1);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[here.rank][here.thread.x], 0, STACK_BYTES};
    makecontext(&context, thread_main, 0);
    thread.is_made = true, setcontext(&context);
}

// Gives every lane's words to `read`, which takes a lane and an index.
auto exchange(std::initializer_list<u32> words) {
    const u32 set = self().exchanges++ % 2;
    std::copy(words.begin(), words.end(), self().offered[set]);
    sync_warp();
    return [set, lanes = &self() - here.thread.x % 32](u32 lane, u32 index) { return lanes[lane].offered[set][index]; };
}

Barrier& barrier_at(u32 address) {
    const u32 offset = smem(address, 8) - reinterpret_cast<char*>(ctas[address >> 24].shared);
    check(offset < 512, "a barrier lies outside the barriers' place");
    return ctas[address >> 24].barriers[offset / 8];
}

void update(u32 address, u32 arrivals, int bytes) {
    Barrier& barrier = barrier_at(address);
    check(barrier.missing >= arrivals && barrier.arrivals, "a barrier has too many arrivals, or was never set up");
    barrier.missing -= arrivals, barrier.pending_bytes += bytes;
    if (!barrier.missing && !barrier.pending_bytes) barrier.missing = barrier.arrivals, barrier.phase ^= 1;
}

char* global(u64 address, u32 bytes) {
    char* const start = reinterpret_cast<char*>(address);
    auto span = launch.spans;
    while (*span && !(span[0] <= start && start + bytes <= span[1])) span += 2;
    check(*span, "an access outside the operands");
    return start;
}

u32 swizzled(u32 address, u32 swizzle_bytes) {
    return swizzle_bytes ? address ^ (address / 128 & (swizzle_bytes / 16 - 1)) * 16 : address;
}

// Calls `move(shared, global, bytes inside the tensor)` for each 16 bytes of a box.
template <class Move> void for_each_piece(const TensorMap& map, Coordinates at, u32 start, Move move) {
    const u32 line_bytes = map.box[0] * map.element_bytes, pitch_bytes = std::max<u32>(line_bytes, map.swizzle_bytes);
    check(map.box[0] <= 256 && map.box[1] <= 256 && map.box[2] == 1 && line_bytes % 16 == 0, "a box is illegal");
    check(!map.swizzle_bytes || line_bytes <= map.swizzle_bytes, "a box is wider than its swizzle");
    check((map.address | map.strides_bytes[0] | map.strides_bytes[1] | at.inner * map.element_bytes) % 16 == 0,
          "a box is not aligned");
    check(start % std::max(128u, 8 * map.swizzle_bytes) == 0, "a box's shared memory is not aligned");
    for (u64 line = 0; line < map.box[1]; ++line)
        for (u32 offset = 0; offset < line_bytes; offset += 16) {
            const i64 along = i64(at.inner) * map.element_bytes + offset,
                      left = map.sizes[0] * map.element_bytes - along;
            const bool is_inside = left > 0 && at.middle + line < map.sizes[1] && at.outer < map.sizes[2];
            const u32 bytes = is_inside ? std::min<i64>(left, 16) : 0;
            const u64 address =
                map.address + along + (at.middle + line) * map.strides_bytes[0] + at.outer * map.strides_bytes[1];
            move(smem(swizzled(start + line * pitch_bytes + offset, map.swizzle_bytes), 16),
                 bytes ? global(address, bytes) : nullptr, bytes);
        }
}

// Reads the elements of one of wgmma's types through a table.
struct Element {
    u32 bytes;
    std::vector<float> values;

    Element(u32 bytes, int exponent_bits, int fraction_bits) : bytes(bytes), values(1 << 8 * bytes) {
        for (u32 bits = 0; bits < values.size(); ++bits)
            values[bits] = exponent_bits ? decode(bits, exponent_bits, fraction_bits) : static_cast<signed char>(bits);
    }

    static const Element& named(std::string_view name) {
        static const Element bf16(2, 8, 7), f16(2, 5, 10), e4m3(1, 4, 3), e5m2(1, 5, 2), s8(1, 0, 0);
        check(name != "tf32", "TF32 is not emulated");
        return name == "bf16" ? bf16 : name == "f16" ? f16 : name == "e4m3" ? e4m3 : name == "e5m2" ? e5m2 : s8;
    }

    // Reads `count` elements of a row of the matrix that a descriptor gives.
    void read_row(float* row_values, u64 descriptor, bool is_transposed, u32 row, u32 count) const {
        const u32 start = descriptor % (1 << 14) * 16, leading = (descriptor >> 16) % (1 << 14) * 16;
        const u32 stride = (descriptor >> 32) % (1 << 14) * 16,
                  line = descriptor >> 62 ? 256 >> (descriptor >> 62) : 16;
        const u32 run = is_transposed ? 1 : 16 / bytes;  // elements that lie together
        for (u32 k = 0; k < count; k += run) {
            const u32 offset = !is_transposed ? row / 8 * stride + row % 8 * line + k * bytes
                               : line > 16 ? 2 * row / line * leading + k / 8 * stride + k % 8 * line + 2 * row % line
                                           : row / 8 * stride + k / 8 * leading + k % 8 * line + 2 * row % line;
            const unsigned char* const at = here.shared + swizzled(start + offset, line) - SMEM_START;
            for (u32 i = 0; i < run; ++i)
                row_values[k + i] = values[bytes == 2 ? reinterpret_cast<const u16*>(at)[i] : at[i]];
        }
    }
};

void run_cluster(Index first, std::minstd_rand& random) {
    std::vector<u32> warps(launch.cluster * launch.threads / 32);
    for (u32 i = 0; i < warps.size(); ++i) warps[i] = i;
    cluster_meeting = {};
    for (u32 rank = 0; rank < launch.cluster; ++rank) {
        std::memset(&ctas[rank], 0, sizeof(Cta)), std::memset(ctas[rank].shared, 0xff, MAX_SMEM_BYTES);
        ctas[rank].running = launch.threads;
        for (u32 i = 0; i < launch.threads; ++i)
            threads[rank][i].is_finished = false, threads[rank][i].awaited = nullptr, threads[rank][i].exchanges = 0;
    }
    const auto run_warp = [&](u32 warp) {
        here.rank = warp % launch.cluster, here.shared = ctas[here.rank].shared,
        here.cta = {first.x + here.rank, first.y, first.z};
        bool has_moved = false;
        for (u32 lane = 0; lane < 32 && !faults; ++lane) {
            here.thread.x = warp / launch.cluster * 32 + lane;
            if (self().is_finished || (self().awaited && *self().awaited == self().seen)) continue;
            has_moved = true, resume(self());
        }
        return has_moved;
    };
    u32 laggard = random() % warps.size(), lagging_warps = 4;
    while (!faults && running_in_cluster()) {
        if (random() % 16 == 0) laggard = random() % warps.size(), lagging_warps = random() % 2 ? 4 : 1;
        const auto place = [&](u32 warp) {
            return std::pair(warp % launch.cluster, warp / launch.cluster / lagging_warps);
        };
        bool has_moved = false;
        std::shuffle(warps.begin(), warps.end(), random);
        for (u32 warp : warps)
            while (place(warp) != place(laggard) && run_warp(warp)) has_moved = true;
        if (!has_moved && in_flight.empty()) has_moved = std::any_of(warps.begin(), warps.end(), run_warp);
        if (has_moved || _setjmp(scheduler)) continue;
        check(!in_flight.empty(), "every thread waits for ever");
        for (u32 count = 1 + random() % in_flight.size(); count; --count) in_flight.front()(), in_flight.pop_front();
    }
    if (faults || _setjmp(scheduler)) return;
    check(in_flight.empty(), "a CTA left before its loads had landed");
    for (const auto* byte = here.shared + launch.smem_bytes; byte < here.shared + MAX_SMEM_BYTES; ++byte)
        check(*byte == 0xff, "a write past shared memory");
}

}  // namespace

u32 run(const Launch& asked, void (*body)(void*), void* argument) {
    launch = asked, kernel_body = body, kernel_argument = argument, faults = asked.cluster > MAX_CTAS;
    here.cluster = launch.cluster, here.ctas = {launch.grid[0], launch.grid[1], launch.grid[2]};
    std::minstd_rand random;
    const u32 across = launch.grid[0] / launch.cluster, clusters = across * launch.grid[1] * launch.grid[2];
    for (u32 turn = 0; turn < clusters && !faults; ++turn) {
        const u32 cluster = (turn + clusters / 2) % clusters;
        run_cluster(
            {cluster % across * launch.cluster, cluster / across % launch.grid[1], cluster / across / launch.grid[1]},
            random);
    }
    for (u32 i = 0; faults && i < MAX_CTAS * MAX_THREADS; ++i)
        threads[i / MAX_THREADS][i % MAX_THREADS] = {};  // left halfway
    in_flight.clear();
    return faults;
}

char* smem(u32 address, u32 bytes) {
    const u32 rank = address >> 24, offset = address % (1 << 24) - SMEM_START;
    check(rank < launch.cluster && ctas[rank].running, "an access to a CTA that is not there");
    check(offset < launch.smem_bytes && offset + bytes <= launch.smem_bytes && offset % bytes == 0,
          "a bad address in shared memory");
    return reinterpret_cast<char*>(ctas[rank].shared + offset);
}

void sync_warp() { meet(ctas[here.rank].warps[here.thread.x / 32], 32); }
void sync_threads(u32 barrier, u32 count) {
    meet(ctas[here.rank].named[barrier], count ? count : ctas[here.rank].running);
}
void sync_cluster() { meet(cluster_meeting, running_in_cluster()); }
u32 shuffle(u32 value, u32 lane) { return exchange({value})(lane, 0); }

void barrier_init(u32 barrier, u32 arrivals) { barrier_at(barrier) = {0, arrivals, arrivals, 0}; }
void barrier_arrive(u32 barrier, u32 expected_bytes) { update(barrier, 1, expected_bytes); }
void barrier_wait(u32 barrier, u32 parity) { wait_while(barrier_at(barrier).phase, parity); }
bool barrier_test(u32 barrier, u32 parity) { return barrier_at(barrier).phase != parity; }

void copy(u32 to, const void* from, u32 bytes, u32 read_bytes) {
    check(reinterpret_cast<u64>(from) % bytes == 0, "a copy is not aligned");
    Dl_info constant;  // A kernel's own constants lie in its library, and no operand does.
    if (read_bytes && !dladdr(from, &constant)) global(reinterpret_cast<u64>(from), read_bytes);
    std::memset(smem(to, bytes), 0xff, bytes);
    in_flight.push_back([=] { std::memcpy(std::memset(smem(to, bytes), 0, bytes), from, read_bytes); });
}

void arrive_after_copies(u32 barrier) {
    in_flight.push_back([=] { update(barrier, 1, 0); });
}

void tma_load(u32 to, u32 barrier, const TensorMap& map, Coordinates at) {
    for_each_piece(map, at, to, [](char* piece, const char*, u32) { std::memset(piece, 0xff, 16); });
    in_flight.push_back([=] {
        for_each_piece(map, at, to, [](char* piece, const char* from, u32 bytes) {
            std::copy_n(from, bytes, static_cast<char*>(std::memset(piece, 0, 16)));
        });
        update(barrier, 0, -int(map.box[0] * map.box[1] * map.element_bytes));
    });
}

void tma_store(const TensorMap& map, Coordinates at, u32 from) {
    self().stores.add([=] {
        for_each_piece(map, at, from, [](const char* piece, char* to, u32 bytes) { std::copy_n(piece, bytes, to); });
    });
}

void tma_commit() { ++self().stores.groups; }
void tma_wait(u32 pending) { self().stores.wait(pending); }

void store_matrices(u32 address, const u32* words, u32 count, bool transpose) {
    const auto read = exchange({words[0], words[1], count > 2 ? words[2] : 0, count > 2 ? words[3] : 0});
    const u32 matrix = here.thread.x % 32 / 8, line = here.thread.x % 8;
    for (u32 i = 0; i < 8 && matrix < count; ++i) {
        const u32 row = transpose ? i : line, column = transpose ? line : i;
        reinterpret_cast<u16*>(smem(address, 16))[i] = read(4 * row + column / 2, matrix) >> 16 * (column % 2);
    }
    sync_warp();
}

// Each thread works out its own sums: two rows by a quarter of the columns.
void multiply(const Multiply& form, void* sums, u64 a, const u32* fragment, u64 b, u32 metadata, u32 selector,
              bool add) {
    const Element &a_type = Element::named(form.a_type), &b_type = Element::named(form.b_type);
    const u32 quad = here.thread.x % 32 / 4 * 4, stored = form.k / (1 + form.is_sparse), is_wide = a_type.bytes == 2;
    struct Row {
        float values[32];
        u8 columns[32];
    } rows[2];
    const u32 none[4] = {}, *const own = fragment ? fragment : none;
    const auto read = exchange({own[0], own[1], own[2], own[3], metadata});
    for (u32 half = 0; half < 2; ++half)
        for (u32 i = 0; i < stored; ++i) {
            if (fragment)
                rows[half].values[i] = a_type.values[read(quad + i % 8 / 2, half + i / 8 * 2) >> 16 * (i % 2) & 0xffff];
            const u32 group = i / 2, lane = quad + (is_wide ? 2 * selector + group / 4 : half + group / 8 * 2);
            const u32 nibble = read(lane, 4) >> 4 * (is_wide ? group % 4 + 4 * half : group % 8) & 15;
            rows[half].columns[i] = form.is_sparse ? 4 * group + (i % 2 ? nibble / 4 : nibble % 4) : i;
        }
    self().multiplies.add([=, &a_type, &b_type]() mutable {
        const u32 first_row = here.thread.x % 128 / 32 * 16 + quad / 4;
        for (u32 half = 0; half < 2 && !fragment; ++half)
            a_type.read_row(rows[half].values, a, form.a_transposed, first_row + 8 * half, stored);
        for (u32 j = 0; j < form.columns / 4; ++j) {
            float column[64];
            b_type.read_row(column, b, form.b_transposed, j / 2 * 8 + here.thread.x % 4 * 2 + j % 2, form.k);
            for (u32 half = 0; half < 2; ++half) {
                double totals[4] = {};  // apart, so that the additions overlap
                for (u32 i = 0; i < stored; i += 4)
                    for (u32 j = 0; j < 4; ++j)
                        totals[j] += double(rows[half].values[i + j]) * column[rows[half].columns[i + j]];
                const double total = totals[0] + totals[1] + totals[2] + totals[3];
                const auto store = [&](auto* typed) {
                    auto& sum = typed[j / 2 * 4 + 2 * half + j % 2];
                    sum = add ? sum + total : total;
                };
                if (form.a_type[0] == 's') store(static_cast<int*>(sums));
                else store(static_cast<float*>(sums));
            }
        }
    });
}

void multiply_commit() { ++self().multiplies.groups; }
void multiply_wait(u32 pending) { self().multiplies.wait(pending), sync_warp(); }

}  // namespace emulator
