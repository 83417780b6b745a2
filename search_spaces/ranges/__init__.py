"""Makes one kernel for a range of sizes out of schedules that were tuned at fixed sizes.

A ranged task is a Task whose extents or formulas hold ranged sizes. No space ever sees one:

    ranged task --buckets--> a few ordinary tasks, which are tuned like any other
    a winner's trace --replayed at its bucket's largest size--> a static loop nest
    --bounds--> each statement skips what lies beyond the sizes of the call
    --kernel--> one function that picks the bucket
    --cpu.remainders--> loops that stop at those sizes, with compiled remainders
"""
