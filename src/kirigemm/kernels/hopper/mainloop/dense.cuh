// In the dense format, both operands are plain.

#include "hopper/mainloop/stage.cuh"

#define FORMAT_PARAMETERS
#define INPUTS {map_a, map_b}

struct Inputs {
    const TensorMap &a, &b;

    template <bool IS_A, typename Move>
    INLINE void for_each_box(const Params& p, Origin origin, u32 block, Move move) const {
        for_each_plain_box<IS_A>(p, IS_A ? a : b, origin, block, move);
    }
};

#if PROMOTES
#include "hopper/mainloop/promoting.cuh"

struct NoFactors {
    INLINE void load(u32, u32, const Consumer&) {}
    INLINE void combine_after(float&, const Params&) {}
    INLINE void finish_reading() const {}
    INLINE float of(u32, u32) const { return 1; }
};
#endif

struct Mainloop : Consumer {
    using Consumer::Consumer;

#if PROMOTES
    INLINE void multiply(Accumulators& acc, Steps steps, TileWriter& writer) {
        multiply_promoting<NoFactors>(*this, acc, steps, writer);
    }
#else
    // A stage's multiplies stay in flight while the next stage's are started.
    INLINE void multiply(Accumulators& acc, Steps steps, TileWriter& writer) {
        begin_sums(acc);
        if (CUTS_BLOCK && p.parts < PARTS) return multiply_short_block(acc);
        u32 step = steps.begin, previous = 0;
#pragma unroll 1
        do {
            pipeline.wait_until_full();
            const Stage stage(pipeline, writer.warpgroup);
            if (blocks_in_step(writer.p, step) == BLOCKS) stage.start<0, STAGE_PARTS>(acc, step != steps.begin);
            else stage.start<0, PARTS>(acc, step != steps.begin);
            wgmma_wait<1>();
            release(previous, step != steps.begin);
            writer.store_between_steps();
            previous = pipeline.slot;
            pipeline.advance();
        } while (++step < steps.end);
        wgmma_wait<0>();
        release(previous, true);
        pin(acc);
    }

    INLINE void multiply_short_block(Accumulators& acc) {
        pipeline.wait_until_full();
        const Stage stage(pipeline, warpgroup);
        if (p.parts == 1) stage.start<0, 1>(acc, false);
        else if (p.parts == 2) stage.start<0, 2>(acc, false);
        else stage.start<0, 3>(acc, false);
        wgmma_wait<0>();
        release(pipeline.slot, true);
        pipeline.advance();
        pin(acc);
    }
#endif
};
