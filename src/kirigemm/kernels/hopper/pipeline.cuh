// Pipelines join the warp roles. The main one passes stages from the producers to the consumers.
//
// Each slot has two barriers. "Full" completes when both producers have announced their bytes and all have landed,
// as have the gather warp's copies if the format has any.
// "Empty" completes when every consumer warp has released it; under a multicast, the warps of all the cluster's
// CTAs, since their loads write to one another.

// The first WARPGROUPS consumers end up with the tile's sums. Any others only help along k.
constexpr u32 TILE_WARPS = 4 * WARPGROUPS, TILE_THREADS = 32 * TILE_WARPS;
constexpr u32 CONSUMER_WARPS = TILE_WARPS * WARPGROUPS_K;

#if GROUPED
INLINE bool gathers_rows(const Params& p) { return p.x_pitch_bytes != 0; }
#else
INLINE bool gathers_rows(const Params&) { return false; }
#endif

INLINE bool format_gathers(const Params& p) { return GATHERS && p.format_gathers; }

INLINE u32 full_barrier(u32 smem, u32 slot) { return smem + 16 * slot; }
INLINE u32 empty_barrier(u32 smem, u32 slot) { return smem + 16 * slot + 8; }

// This is one side's place in the pipeline.
struct Pipeline {
    u32 smem, stages, slot = 0, parity = 0;

    INLINE Pipeline(u32 smem, u32 stages) : smem(smem), stages(stages) {}

    // Sets up the full barriers or the empty ones. Lanes could only take turns at this, and a loop would fence at each.
    static INLINE void initialise(const Params& p, u32 smem, bool full) {
        const u32 fillers = gathers_rows(p) ? 1 + 64 : 2 + 32 * format_gathers(p);
        const u32 arrivals = full ? fillers : CONSUMER_WARPS * p.unit_tiles;
#pragma unroll
        for (u32 slot = 0; slot < MAX_STAGES; ++slot)
            barrier_init(full ? full_barrier(smem, slot) : empty_barrier(smem, slot), arrivals);
        fence_barrier_init();
        fence_async_proxy();
    }

    INLINE u32 stage() const { return smem + STAGES_OFFSET + slot * STAGE_BYTES; }
    INLINE u32 full() const { return full_barrier(smem, slot); }

    // A fresh barrier counts as having completed the phase before its first, so the first lap does not wait.
    INLINE void wait_until_empty() const { barrier_wait(empty_barrier(smem, slot), parity ^ 1); }

    INLINE void begin_filling(u32 bytes) const {
        wait_until_empty();
        barrier_arrive_expecting(full(), bytes);
    }

    INLINE void wait_until_full() const { barrier_wait(full(), parity); }

    INLINE bool is_full() const { return barrier_test(full(), parity); }

    INLINE void wait_until_drained() {
#pragma unroll 1
        for (u32 i = 0; i < stages; ++i, advance()) wait_until_empty();
    }

    INLINE void advance() {
        if (++slot == stages) slot = 0, parity ^= 1;
    }
};

// A consumer warp's end of the pipeline. Under a multicast, lane r hands a slot back to CTA r.
struct Consumer {
    const Params& p;
    const u32 warpgroup, releasing_smem;
    const bool releases;
    Pipeline pipeline;

    INLINE Consumer(const Params& p, u32 smem, u32 warpgroup)
        : p(p), warpgroup(warpgroup),
          releasing_smem(peer_address(smem, multicasts(p) ? min(threadIdx.x % 32, p.unit_tiles - 1) : cluster_rank())),
          releases(kept(threadIdx.x % 32 < p.unit_tiles)), pipeline(smem, p.stages) {}

    INLINE void release(u32 slot, bool condition) const {
        barrier_arrive_if(releases && condition, empty_barrier(releasing_smem, slot));
    }
};

// With a gate, a tile's coordinate counts the output's rows. A's come as one piece, or as one from each of its halves.
INLINE u32 first_row_of(TileCoord coord) { return GATED && PIECES == 1 ? 2 * coord.a : coord.a; }
INLINE u32 second_piece_gap(const Params& p) { return PIECES == 2 ? p.size_inner - PIECE_ROWS : 0; }

// The epilogue's tables pass from the warp that fills them to the consumers as one more slot would, once for a tile.
struct TableSlot {
    Tables<TILE_A, TILE_B>& tables;
    u32 smem, parity = 0;

    static INLINE void initialise(u32 smem) {
        if constexpr (TABLES > 0) {
            barrier_init(full_barrier(smem, MAX_STAGES), 32);
            barrier_init(empty_barrier(smem, MAX_STAGES), TILE_THREADS);
        }
    }

    INLINE void fill(const Params& p, const Epilogue& epilogue, TileCoord coord) {
        barrier_wait(empty_barrier(smem, MAX_STAGES), parity ^= 1);
        tables.fill<32>(epilogue, threadIdx.x % 32, p.batches, coord.batch, first_row_of(coord), coord.b,
                        second_piece_gap(p));
        tables.spread(threadIdx.x % 32);
        barrier_arrive(full_barrier(smem, MAX_STAGES));
    }

    INLINE void wait_until_full() const {
        if constexpr (TABLES > 0) barrier_wait(full_barrier(smem, MAX_STAGES), parity);
    }

    INLINE void release() {
        if constexpr (TABLES > 0) barrier_arrive(empty_barrier(smem, MAX_STAGES));
        parity ^= 1;
    }
};

// The output's buffers pass likewise from the consumers to the store warp. A slot is one buffer of each warpgroup.
struct StorePipeline {
    u32 smem, slot = 0, parity = 0;

    static INLINE void initialise(u32 smem) {
#pragma unroll
        for (u32 slot = 0; BUFFERED && slot < BUFFERS; ++slot) {
            barrier_init(StorePipeline{smem, slot}.full(), TILE_WARPS);
            barrier_init(StorePipeline{smem, slot}.empty(), 1);
        }
        if constexpr (LENT_ROUNDS > 0) barrier_init(StorePipeline{smem}.lent_full(), TILE_WARPS);
    }

    INLINE u32 buffer(u32 warpgroup) const {
        return smem + BUFFERS_OFFSET + (slot * WARPGROUPS + warpgroup) * BUFFER_BYTES;
    }

    INLINE u32 full() const { return full_barrier(smem, MAX_STAGES + 1 + slot); }
    INLINE u32 empty() const { return empty_barrier(smem, MAX_STAGES + 1 + slot); }
    INLINE u32 lent_full() const { return full_barrier(smem, MAX_STAGES + 1 + BUFFERS); }

    INLINE void advance() {
        if (++slot == BUFFERS) slot = 0, parity ^= 1;
    }
};
