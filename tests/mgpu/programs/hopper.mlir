// Four blocks in clusters of two each fetch 4 rows through a tensor map, and add their rank in the cluster.
// main returns 0 if every element is right.
!tile = memref<4x32xf32, 3>
!map = !nvgpu.tensormap.descriptor<tensor = !tile, swizzle = none, l2promo = none, oob = zero, interleave = none>
!barrier = !nvgpu.mbarrier.group<memorySpace = #gpu.address_space<workgroup>>
module attributes {gpu.container_module} {
  gpu.module @device {
    memref.global "private" @tile : !tile {alignment = 128}

    gpu.func @fetch_rows(%address: !llvm.ptr, %out: memref<512xf32>) kernel {
      %map = builtin.unrealized_conversion_cast %address : !llvm.ptr to !map
      %zero = arith.constant 0 : index
      %one = arith.constant 1 : index
      %rows = arith.constant 4 : index
      %columns = arith.constant 32 : index
      %tile_bytes = arith.constant 512 : index
      %patience = arith.constant 10000000 : index
      %phase = arith.constant false
      %thread = gpu.thread_id x
      %block = gpu.block_id x
      %first = arith.cmpi eq, %thread, %zero : index
      %tile = memref.get_global @tile : !tile
      %arrived = nvgpu.mbarrier.create -> !barrier
      scf.if %first {
        nvgpu.mbarrier.init %arrived[%zero], %one : !barrier
        nvvm.fence.proxy {kind = #nvvm.proxy_kind<async>}
      }
      gpu.barrier
      scf.if %first {
        %top = arith.muli %block, %rows : index
        nvgpu.mbarrier.arrive.expect_tx %arrived[%zero], %tile_bytes : !barrier
        nvgpu.tma.async.load %map[%zero, %top], %arrived[%zero] to %tile : !map, !barrier -> !tile
      }
      nvgpu.mbarrier.try_wait.parity %arrived[%zero], %phase, %patience : !barrier

      %row = arith.divui %thread, %columns : index
      %column = arith.remui %thread, %columns : index
      %value = memref.load %tile[%row, %column] : !tile
      %rank = nvvm.read.ptx.sreg.cluster.ctarank : i32
      %shift = arith.sitofp %rank : i32 to f32
      %result = arith.addf %value, %shift : f32
      %threads = arith.constant 128 : index
      %before = arith.muli %block, %threads : index
      %i = arith.addi %before, %thread : index
      memref.store %result, %out[%i] : memref<512xf32>
      gpu.return
    }
  }

  func.func @main() -> i32 {
    %zero = arith.constant 0 : index
    %one = arith.constant 1 : index
    %two = arith.constant 2 : index
    %four = arith.constant 4 : index
    %columns = arith.constant 32 : index
    %threads = arith.constant 128 : index
    %count = arith.constant 512 : index

    %matrix = gpu.alloc host_shared () : memref<16x32xf32>
    %out = gpu.alloc host_shared () : memref<512xf32>
    scf.for %i = %zero to %count step %one {
      %row = arith.divui %i, %columns : index
      %column = arith.remui %i, %columns : index
      %number = arith.index_cast %i : index to i32
      %value = arith.sitofp %number : i32 to f32
      memref.store %value, %matrix[%row, %column] : memref<16x32xf32>
    }
    %unranked = memref.cast %matrix : memref<16x32xf32> to memref<*xf32>
    %map = nvgpu.tma.create.descriptor %unranked box[%four, %columns] : memref<*xf32> -> !map
    %address = builtin.unrealized_conversion_cast %map : !map to !llvm.ptr
    gpu.launch_func @device::@fetch_rows clusters in (%two, %one, %one) blocks in (%four, %one, %one)
        threads in (%threads, %one, %one) args(%address : !llvm.ptr, %out : memref<512xf32>)

    %wrong = scf.for %i = %zero to %count step %one iter_args(%so_far = %zero) -> index {
      %block = arith.divui %i, %threads : index
      %rank = arith.remui %block, %two : index
      %sum = arith.addi %i, %rank : index
      %number = arith.index_cast %sum : index to i32
      %expected = arith.sitofp %number : i32 to f32
      %found = memref.load %out[%i] : memref<512xf32>
      %differs = arith.cmpf une, %found, %expected : f32
      %mark = arith.select %differs, %one, %so_far : index
      scf.yield %mark : index
    }
    %status = arith.index_cast %wrong : index to i32
    return %status : i32
  }
}
