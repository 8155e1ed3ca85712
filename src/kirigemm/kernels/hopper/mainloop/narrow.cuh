// In the narrow format, A is a quantised weight, which each thread unpacks into registers, and B is plain, in 16 bits.
//
// A stage is one block, made of chunks of 64 columns. While a run of RUN_PARTS parts is multiplied, the next is
// unpacked. With several warpgroups along k, each takes its share of every stage's chunks, and the first adds up their
// sums.

#include "hopper/mainloop/stage.cuh"
#include "hopper/mainloop/scales.cuh"
#include "hopper/mainloop/unpack.cuh"

constexpr u32 CHUNK_K = 64, CHUNK_PARTS = 4, PACKED_CHUNK_BYTES = SLAB_ROWS * CHUNK_K / 2, B_CHUNK_BYTES = TILE_B * 128;
constexpr u32 GROUP_BYTES = WEIGHT_SLABS * RECORD_BYTES;  // the tile's records for one group
constexpr u32 OWN_K = BLOCK_K / WARPGROUPS_K, OWN_CHUNKS = OWN_K / CHUNK_K;  // one warpgroup's

#define FORMAT_PARAMETERS , const __grid_constant__ TensorMap map_scales, u32 packed_slab_rows
#define INPUTS {map_a, map_b, map_scales, packed_slab_rows}

struct Inputs {
    const TensorMap &a, &b, &scales;
    u32 packed_slab_rows;

    // Codes of 4 bits move as plain rows, a slab at a time. Past the end of k they are the next slab's, and meet zeros.
    template <bool IS_A, typename Move>
    INLINE void for_each_box(const Params& p, Origin origin, u32 block, Move move) const {
        constexpr u32 BOX_K = IS_A ? A_LINE_BYTES : CHUNK_K,
                      BOX_BYTES = IS_A ? PIECE_ROWS * A_LINE_BYTES : B_CHUNK_BYTES;
        if constexpr (IS_A && CODE_BITS == 4) {
#pragma unroll
            for (u32 slab = 0; slab < WEIGHT_SLABS; ++slab) {
                const u32 chunk = block * (BLOCK_K / CHUNK_K);
                move(a,
                     {0, (origin.row / SLAB_ROWS + slab) * packed_slab_rows + chunk * PACKED_CHUNK_ROWS, origin.depth},
                     slab * SLAB_BYTES);
            }
        } else {
#pragma unroll
            for (u32 box = 0; box < BLOCK_K / BOX_K; ++box)
                move(IS_A ? a : b, {block * BLOCK_K + box * BOX_K, origin.row, origin.depth}, box * BOX_BYTES);
        }
        if constexpr (IS_A) move_scales(scales, origin, block, move);
    }
};

// Says where a thread's share of a stage starts in shared memory.
struct Addresses {
    u32 codes, scales, zeros;

    INLINE Addresses operator+(u32 offset) const { return {codes + offset, scales + offset, zeros + offset}; }
};

// Holds a thread's share of one chunk of one slab. Codes of 8 bits would take too many registers, and are read later.
struct Chunk {
    static constexpr u32 SPAN_K = GROUP_K && GROUP_K < OWN_K ? GROUP_K : OWN_K;  // that one record serves
    static constexpr u32 GROUPS = SPAN_K < CHUNK_K ? CHUNK_K / SPAN_K : 1;

    u32 words[CHUNK_PARTS];
    StoredGroup groups[GROUPS];

    // A group that began in the last chunk stays.
    INLINE void load(Addresses at, u32 slab, u32 chunk) {
        if constexpr (CODE_BITS == 4)
            load_shared(words, at.codes + slab_offset(0, slab, SLAB_BYTES) + chunk * PACKED_CHUNK_BYTES);
#pragma unroll
        for (u32 i = 0; i < GROUPS && chunk * CHUNK_K % SPAN_K == 0; ++i) {
            const u32 offset = (chunk * CHUNK_K / SPAN_K + i) * GROUP_BYTES + slab_offset(0, slab, RECORD_BYTES);
            groups[i].load(at.scales + offset, at.zeros + offset);
        }
    }

    // Register i holds two neighbours in row i % 2. `part` counts from the start of the warpgroup's share.
    INLINE void unpack(u32 (&fragment)[4], Addresses at, u32 slab, u32 part) const {
#pragma unroll
        for (u32 row = 0; row < 2; ++row) {
            const RowScale scale(groups[part % CHUNK_PARTS * GROUPS / CHUNK_PARTS], row);
            if constexpr (CODE_BITS == 4) {
                fragment[row] = from_nibbles(words[part % CHUNK_PARTS], row, scale);
                fragment[row + 2] = from_nibbles(words[part % CHUNK_PARTS], row + 2, scale);
            } else {
                const u32 box = 16 * part / A_LINE_BYTES, line = box * PIECE_ROWS + 8 * row;
                const u32 offset = line * A_LINE_BYTES + slab_offset(0, slab, SLAB_ROWS * A_LINE_BYTES);
                u32 piece[4];
                load_shared(piece, (at.codes ^ 16 * part % A_LINE_BYTES) + offset);
                fragment[row] = from_bytes(piece[0], piece[1], scale);
                fragment[row + 2] = from_bytes(piece[2], piece[3], scale);
            }
        }
    }
};

struct Mainloop : Consumer {
    using Consumer::Consumer;

    const u32 place_k = warpgroup / WARPGROUPS, place_a = warpgroup % WARPGROUPS;
    const Addresses first = first_addresses();

    INLINE Addresses first_addresses() const {
        const u32 start = pipeline.smem + STAGES_OFFSET + B_BYTES, thread = threadIdx.x % 128;
        const u32 group = group_of(place_k * OWN_K);
        const u32 record = start + SCALES_OFFSET + group * GROUP_BYTES + slab_offset(place_a, 0, RECORD_BYTES);
        const u32 line = slab_offset(place_a, 0, SLAB_ROWS * A_LINE_BYTES) + first_place(0).a * A_LINE_BYTES;
        const u32 codes = CODE_BITS == 4 ? slab_offset(place_a, 0, SLAB_BYTES) +
                                               place_k * OWN_CHUNKS * PACKED_CHUNK_BYTES + thread * 16
                                         : place_k * OWN_K * PIECE_ROWS + line + line / 128 % (A_LINE_BYTES / 16) * 16;
        const u32 zeros = record + RECORD_SCALE_BYTES + own_row_pair() * CODE_BITS / 4;
        return {kept(start + codes), kept(record + own_scales_offset()), ZERO_POINTS ? kept(zeros) : 0};
    }

    INLINE void multiply(Accumulators& acc, Steps steps, TileWriter& writer) {
        static_assert(OWN_CHUNKS * CHUNK_PARTS / RUN_PARTS % 2 == 0, "runs take turns in two sets of registers");
        begin_sums(acc);
        u32 step = steps.begin, previous = 0;
#pragma unroll 1
        do {
            pipeline.wait_until_full();
            const Addresses at = first + pipeline.slot * STAGE_BYTES;
            const u32 b16 = Stage(pipeline, 0).b16 + place_k * (OWN_CHUNKS * B_CHUNK_BYTES / 16);
            Chunk chunks[SLABS], next[SLABS];
#pragma unroll
            for (u32 slab = 0; slab < SLABS; ++slab) next[slab].load(at, slab, 0);
#pragma unroll
            for (u32 part = 0; part < OWN_CHUNKS * CHUNK_PARTS; part += RUN_PARTS) {
#pragma unroll
                for (u32 slab = 0; slab < SLABS && part % CHUNK_PARTS == 0; ++slab) {
                    chunks[slab] = next[slab];
                    if (part / CHUNK_PARTS + 1 < OWN_CHUNKS) next[slab].load(at, slab, part / CHUNK_PARTS + 1);
                }
                start_run(acc, chunks, at, b16, part, part > 0 || step != steps.begin);
                wgmma_wait<1>();
                if (part == 0) release(previous, step != steps.begin);
            }
            writer.store_between_steps();  // between two runs, its branch would make ptxas serialise them
            previous = pipeline.slot;
            pipeline.advance();
        } while (++step < steps.end);
        wgmma_wait<0>();
        release(previous, true);
        pin(acc);
        if constexpr (WARPGROUPS_K > 1) add_up_along_k(acc);
#pragma unroll
        for (u32 i = 0; QUARTERS_SECOND_ROW && i < SLABS * TILE_B / 2; ++i)
            if (i / 2 % 2) quadruple_here(acc[i / (TILE_B / 2)][i % (TILE_B / 2)]);
    }

    static INLINE void start_run(Accumulators& acc, const Chunk (&chunks)[SLABS], Addresses at, u32 b16, u32 first,
                                 bool accumulate) {
        u32 fragments[RUN_PARTS * SLABS][4];
#pragma unroll
        for (u32 i = 0; i < RUN_PARTS * SLABS; ++i)
            chunks[i % SLABS].unpack(fragments[i], at, i % SLABS, first + i / SLABS);
#pragma unroll
        for (u32 i = 0; i < RUN_PARTS * SLABS * 4; ++i) pin(fragments[i / 4][i % 4]);
        wgmma_fence();
#pragma unroll
        for (u32 i = 0; i < RUN_PARTS * SLABS; ++i) {
            const u32 part = first + i / SLABS, offset = part / CHUNK_PARTS * B_CHUNK_BYTES + part % CHUNK_PARTS * 32;
            wgmma(acc[i % SLABS], fragments[i], matrix_descriptor<128, false>(b16 + offset / 16),
                  accumulate || i >= SLABS);
        }
        wgmma_commit();
    }

    INLINE void add_up_along_k(Accumulators& acc) const {
        constexpr u32 QUADS = SLABS * TILE_B / 8, BARRIER = 6;
        const auto sums = [&](u32 quad) { return acc[quad % SLABS] + quad / SLABS * 4; };
        const u32 own = pipeline.smem + STAGES_OFFSET - FORMAT_BYTES + threadIdx.x % TILE_THREADS * 16;
        const auto address = [&](u32 place, u32 quad) {
            return own + ((place - 1) * QUADS + quad) * TILE_THREADS * 16;
        };
        sync_threads(BARRIER, 32 * CONSUMER_WARPS);  // the last tile's sums have been read
#pragma unroll
        for (u32 quad = 0; quad < QUADS && place_k > 0; ++quad) store_shared_quad(address(place_k, quad), sums(quad));
        sync_threads(BARRIER, 32 * CONSUMER_WARPS);
#pragma unroll
        for (u32 i = 0; i != (WARPGROUPS_K - 1) * QUADS && place_k == 0; ++i) {
            u32 bits[4];
            load_shared(bits, address(1 + i / QUADS, i % QUADS));
#pragma unroll
            for (u32 j = 0; j < 4; ++j) sums(i % QUADS)[j] += __uint_as_float(bits[j]);
        }
    }
};
