// Fills on two streams, joins them, and launches three times with more shared memory than CUDA gives unasked.
// main returns 0 if every sum is right.
!shared = memref<15000xi32, #gpu.address_space<workgroup>>
module attributes {gpu.container_module} {
  gpu.module @device {
    // sums[i] += terms[j] + j, where j = i xor 1 is the thread that left the term at the far end of shared memory.
    gpu.func @add_neighbour(%sums: memref<512xi32>, %terms: memref<512xi16>) kernel {
      %zero = arith.constant 0 : index
      %one = arith.constant 1 : index
      %end = arith.constant 14999 : index
      %bytes = gpu.dynamic_shared_memory : memref<?xi8, #gpu.address_space<workgroup>>
      %slots = memref.view %bytes[%zero][] : memref<?xi8, #gpu.address_space<workgroup>> to !shared
      %block = gpu.block_id x
      %thread = gpu.thread_id x
      %threads = arith.constant 128 : index
      %before = arith.muli %block, %threads : index
      %i = arith.addi %before, %thread : index
      %short = memref.load %terms[%i] : memref<512xi16>
      %term = arith.extsi %short : i16 to i32
      %number = arith.index_cast %i : index to i32
      %mine = arith.addi %term, %number : i32
      %my_slot = arith.subi %end, %i : index
      memref.store %mine, %slots[%my_slot] : !shared
      gpu.barrier
      %j = arith.xori %i, %one : index
      %its_slot = arith.subi %end, %j : index
      %its = memref.load %slots[%its_slot] : !shared
      %old = memref.load %sums[%i] : memref<512xi32>
      %new = arith.addi %old, %its : i32
      memref.store %new, %sums[%i] : memref<512xi32>
      gpu.return
    }
  }

  func.func @main() -> i32 {
    %zero = arith.constant 0 : index
    %one = arith.constant 1 : index
    %rounds = arith.constant 3 : index
    %blocks = arith.constant 4 : index
    %threads = arith.constant 128 : index
    %count = arith.constant 512 : index
    %none = arith.constant 0 : i32
    %smem = arith.constant 60000 : i32
    %start = arith.constant 100 : i32
    %term = arith.constant 9 : i16
    %base = arith.constant 127 : index

    gpu.set_default_device %none
    %host = memref.alloc() : memref<512xi32>
    %unranked = memref.cast %host : memref<512xi32> to memref<*xi32>
    gpu.host_register %unranked : memref<*xi32>

    %left = gpu.wait async
    %sums, %left1 = gpu.alloc async [%left] () : memref<512xi32>
    %left2 = gpu.memset async [%left1] %sums, %start : memref<512xi32>, i32
    %right = gpu.wait async
    %terms, %right1 = gpu.alloc async [%right] () : memref<512xi16>
    %right2 = gpu.memset async [%right1] %terms, %term : memref<512xi16>, i16
    %both = gpu.wait async [%left2, %right2]
    gpu.wait [%both]

    scf.for %round = %zero to %rounds step %one {
      gpu.launch_func @device::@add_neighbour blocks in (%blocks, %one, %one) threads in (%threads, %one, %one)
          dynamic_shared_memory_size %smem args(%sums : memref<512xi32>, %terms : memref<512xi16>)
    }

    %back = gpu.wait async
    %back1 = gpu.memcpy async [%back] %host, %sums : memref<512xi32>, memref<512xi32>
    %back2 = gpu.dealloc async [%back1] %sums : memref<512xi32>
    %back3 = gpu.dealloc async [%back2] %terms : memref<512xi16>
    gpu.wait [%back3]
    gpu.host_unregister %unranked : memref<*xi32>

    %wrong = scf.for %i = %zero to %count step %one iter_args(%so_far = %zero) -> index {
      %j = arith.xori %i, %one : index
      %added = arith.muli %j, %rounds : index
      %expected = arith.addi %added, %base : index
      %sum = memref.load %host[%i] : memref<512xi32>
      %found = arith.index_cast %sum : i32 to index
      %differs = arith.cmpi ne, %found, %expected : index
      %mark = arith.select %differs, %one, %so_far : index
      scf.yield %mark : index
    }
    memref.dealloc %host : memref<512xi32>
    %status = arith.index_cast %wrong : index to i32
    return %status : i32
  }
}
