"""The table of constants in the cost estimates of the `contraction` and `winograd` spaces.

They were fitted to timings of AVX2 and AVX-512 kernels, among them shapes of the benchmarks.
`scripts/refit_costs.py` fits them again.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class CostConstants:
    """The fitted constants of the estimates. A value is in cycles unless its comment says not.

    A step is one iteration of a register tile's reduction. A constant whose name ends in
    `_threshold` chooses between two formulas, so an estimate does not vary smoothly with it.
    """

    # The arithmetic of a contraction

    #: A step takes at least this long, since each multiply-add waits for the one before it.
    step_latency: float = 4.4
    #: This is the same bound for a short reduction, such as a window, which overlaps the next.
    short_step_latency: float = 3
    #: Each load adds this much, which the other units cannot overlap.
    unhidden_load: float = 0.09
    #: Each of the first few spilled vector registers adds this much to a step.
    spilled_register: float = 0.4
    #: A row whose address finds no free register counts as this many more loads.
    loads_per_spilled_address: float = 0.5
    #: A row that overflows a set of the L1 cache counts as this many more loads.
    loads_per_set_conflict: float = 0.5
    #: Each accumulator of a depthwise tile beyond the eighth counts as this many more loads.
    loads_per_depthwise_accumulator: float = 0.4

    # Its loops

    #: Each block costs this much to start.
    block_start: float = 10
    #: Each tile costs this much to start.
    tile_start: float = 3
    #: Each entry into the loop over the K axis costs this much.
    loop_entry: float = 1.5
    #: Each iteration of the innermost loop that is not unrolled costs this much.
    loop_iteration: float = 0.1
    #: An unrolled body may hold this many multiply-adds before its size slows it.
    free_body_size: float = 100
    #: Beyond that size, this many multiply-adds add one cycle to each step.
    body_size_per_cycle: float = 500
    #: Storing and reloading an accumulator costs this much for each block of the K axis.
    accumulator_reload: float = 4
    #: Each accumulator that the epilogue's loads push out of the registers costs this much.
    epilogue_spill: float = 1.5
    #: After a short sum, each accumulator beyond half of the registers costs this much to store.
    short_sum_accumulator: float = 2
    #: The guards of inlined padding add this much to a step, unless the window is unrolled.
    padding_guard_stall: float = 0.1
    #: They add this much more where the guard of a row is inside the loop over the K axis.
    inner_padding_guard_stall: float = 2
    #: A window that slides along the lanes adds this much to a step, for its unaligned loads.
    sliding_lanes_stall: float = 0.1
    #: A window inside the K axis adds this much if its pixels overflow their sets of the L1 cache.
    window_conflict_stall: float = 3
    #: It adds this much if it has three axes or more, whose short loops start at every step.
    deep_window_stall: float = 1
    #: Unrolling a whole window inside the K axis adds this much, since it only slows the build.
    unrolled_window_stall: float = 0.1
    #: A polynomial after a tile with no loop adds this much, since LLVM mixes the two and spills.
    long_epilogue_stall: float = 2.5

    # Its memory traffic

    #: Each byte that is read from the L2 cache adds this much. Prefetching hides the rest.
    l2_byte: float = 0.004
    #: Each byte that is read from beyond the L2 cache adds this much.
    l3_byte: float = 0.02
    #: Each byte of rows that are fetched ahead neither by the core nor by us adds this much more.
    late_row_byte: float = 0.2
    #: A step that moves on to another cache line of an operand adds this much.
    strided_step: float = 0.3
    #: It adds this much more if that line is a whole number of pages further on.
    page_step: float = 3
    #: A step adds this much if its constants are not packed, as uneven tiles of a group are not.
    unpacked_step: float = 2
    #: Reading an image in strips of channels costs as much as this many passes over it in order.
    strip_passes: float = 3
    #: Prefetching the next panel hides this share of the time to fetch it.
    prefetched_share: float = 0.8
    #: Both operands stay in the L2 cache if together they fill at most this share of it.
    resident_l2_threshold: float = 0.75
    #: What tiles reuse stays in the L1 cache if it fills at most this share of it.
    reused_l1_threshold: float = 0.6
    #: What tiles reuse stays in the L2 cache if it fills at most this share of it.
    reused_l2_threshold: float = 0.6
    #: What blocks reuse stays in the L2 cache if it fills at most this share of it.
    block_l2_threshold: float = 0.5

    # Its copies and its epilogue

    #: Copying a byte of an operand in its own layout costs this much.
    copied_byte: float = 0.05
    #: Copying an element of an operand into another layout costs this much.
    repacked_element: float = 0.8
    #: An epilogue after each tile costs this much for each vector that it stores whole.
    tile_epilogue_vector: float = 1
    #: It costs this much for each element where the lanes are apart in the result.
    tile_epilogue_element: float = 0.5
    #: An epilogue after each block costs this much for each vector that it stores whole.
    block_epilogue_vector: float = 2.5
    #: It costs this much for each element where the lanes are apart in the result.
    block_epilogue_element: float = 0.7

    # Its threads

    #: Starting and joining a parallel loop costs this much.
    parallel_launch: float = 3000
    #: Each byte that moves from one core's cache to another's costs this much.
    byte_between_cores: float = 0.05
    #: A cache line that two threads write moves between them this many times.
    false_sharing_moves: float = 4

    # Winograd's convolution

    #: A step of the products takes at least this long.
    winograd_step_latency: float = 4.4
    #: Each load adds this much to a step.
    winograd_load: float = 0.03
    #: Each register tile costs this much to start and to store.
    winograd_tile_start: float = 20
    #: Transforming a vector costs this much, besides what grows with the size of the tile.
    winograd_transform: float = 2
    #: Each unit of that size adds this much.
    winograd_transform_per_size: float = 1
    #: The transforms take this many times as long when their block leaves the L2 cache.
    winograd_uncached_transform_factor: float = 2
    #: Each byte of weights costs this much for each block, when they stay in the L2 cache.
    winograd_l2_byte: float = 0.01
    #: It costs this much when they stay in the L3 cache.
    winograd_l3_byte: float = 0.04
    #: It costs this much when they come from main memory.
    winograd_memory_byte: float = 0.1
    #: Weights from beyond the L2 cache cost this many times as much if they are not prefetched.
    winograd_unprefetched_factor: float = 2.5
    #: A block's transforms stay in the L2 cache if they fill at most this share of it.
    winograd_block_l2_threshold: float = 0.5
    #: The weights stay in the L3 cache if they have fewer than this many MiB.
    winograd_l3_threshold: float = 20


FITTED = CostConstants()
