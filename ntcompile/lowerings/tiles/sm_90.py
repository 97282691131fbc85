"""The tiles for the H100 and the H200.

`look_up` and its callers say what each fact in a condition means.
"""

# One or two rows of x. Where a program is `busy`, wider tiles share out what it does once.
# With at most one output for each SM, as in an adapter, only latency counts, so they are narrow.
DENSE = """
when                                           | block_n chunks loads num_warps unroll pdl
# Long rows are few, so several warps share each.
row_loads>512 outputs_per_sm<=1                | 1       2      256   8         1      .
row_loads>512 !resident gated rows=2           | 2       2      256   8         1      .
row_loads>512 busy                             | 4       2      256   8         1      .
row_loads>512                                  | 2       2      256   8         1      .
# Short steps waste little of a row that is no power of two.
row_loads>256 ragged !resident gated !normed   | 2       1      64    2         5      .
row_loads>256 ragged !resident gated !busy     | 8       2      32    4         1      .
row_loads>256 ragged !resident normed !busy    | 8       4      32    4         1      .
row_loads>256 !resident lone outputs_per_sm<28 | 4       4      32    4         1      .
# Many small programs keep the memory busy to the end.
row_loads>256 !resident gated busy             | 2       2      128   4         3      .
row_loads>256 !resident gated                  | 1       2      128   4         3      .
row_loads>128 !resident gated busy rows=1      | 4       1      128   4         3      .
row_loads>128 !resident gated                  | 2       1      128   4         3      .
row_loads>=256 !resident after_norm !busy      | 4       1      256   8         3      .
# These follow an attention, whose programs would crowd early ones.
row_loads>128 !resident !normed busy           | 16      1      128   4         3      0
row_loads>128 !resident !normed                | 8       1      128   4         3      0
row_loads>=256 !resident busy                  | 8       1      256   8         3      .
row_loads>=256 !resident                       | 4       1      256   8         3      .
row_loads>128 !resident busy                   | 8       1      128   4         3      .
row_loads>128 !resident                        | 4       1      128   4         3      .
!normed row_loads>256 outputs_per_sm<=1        | 1       4      128   4         1      .
!normed !resident gated rows=2                 | 4       8      32    4         1      .
!normed busy outputs_per_sm>1                  | 8       8      32    4         1      .
!normed                                        | 4       8      32    4         1      .
# Each program repeats the norm, so few large ones do less.
gated !resident rows=2                         | 8       4      32    4         1      .
gated busy outputs_per_sm>1                    | 16      4      32    4         1      .
gated row_loads>128 outputs_per_sm<=16         | 4       8      32    4         1      .
gated                                          | 8       4      32    4         1      .
!resident busy                                 | 16      4      32    4         1      .
!resident                                      | 8       4      32    4         1      .
outputs_per_sm<=2                              | 2       4      128   4         1      .
row_loads>256 ragged !busy                     | 8       4      32    4         1      .
                                               | 32      4      32    8         1      .
"""

# The widest tile that leaves most SMs a program. With more programs, two share an SM's registers.
DENSE_TRANSPOSED = """
when               | n_bytes loads num_warps unroll
n_bytes_per_sm>128 | 128     128   8         3
n_bytes_per_sm>=96 | 128     256   8         1
n_bytes_per_sm>64  | 64      256   8         3
n_bytes_per_sm>=48 | 64      512   8         1
n_bytes_per_sm>32  | 32      512   8         3
                   | 32      1024  8         1
"""

# One or two rows times codes. A thread's rows of the weight share the work on its columns of x.
DECODED = """
when                                        | block_n n_bytes loads num_warps
transposed                                  | .       32      128   4
# With more than two rows of the weight, these spill their registers.
nibbles gated rows=2 row_loads>512          | 2       .       128   8
nibbles gated rows=2                        | 2       .       64    4
nibbles !gated !normed rows=1 row_loads>512 | 8       .       128   8
nibbles !gated !normed rows=1               | 8       .       64    4
row_loads>512                               | 4       .       128   8
                                            | 4       .       64    4
"""

# One row. With less to do for each code, a thread has room for more rows and for longer steps.
SCALED_SUMS = """
when                                | block_n loads registers
# One step. The second pass would take every register.
nibbles normed row_loads<=128 gated | 4       128   168
nibbles normed row_loads<=128       | 8       128   168
nibbles gated                       | 4       64    .
nibbles                             | 8       64    .
normed gated                        | 8       64    .
normed                              | 16      64    .
row_loads>512                       | 8       128   .
                                    | 4       64    .
"""

# More rows, on the tensor cores. Where there is no more than a program for each SM, deep pipelines
# keep the memory busy, and keep a second program off the SM. A row of up to 1,024 is one step.
DENSE_DOT = """
when                                          | block_n chunks block_k num_stages late
gated width<=1024 outputs_per_sm<=64 rows<=16 | 16      4      256     1          1
gated normed outputs_per_sm<=100              | 64      1      128     4          1
gated normed                                  | 64      1      128     3          1
gated                                         | 64      1      128     5          1
outputs_per_sm>64                             | 64      1      128     3          .
width<=1024                                   | 16      4      256     1          .
# These come before an attention, which fetches its keys early.
after_norm outputs_per_sm>32                  | 64      1      128     6          .
after_norm outputs_per_sm>16                  | 32      4      64      5          .
after_norm                                    | 16      4      64      6          .
outputs_per_sm>32 width>8192                  | 64      1      128     7          1
outputs_per_sm>32                             | 32      4      64      5          1
outputs_per_sm>16                             | 32      4      64      7          1
outputs_per_sm>8 width<=4096                  | 16      4      128     6          1
                                              | 16      4      64      8          .
"""

# The same in float32, or for a weight that is stored as (K, N).
OTHER_DOT = """
when                                                    | block_n chunks block_k num_stages pdl
outputs_per_sm>=64 gated                                | 64      1      128     4          .
outputs_per_sm>64                                       | 64      1      128     3          .
outputs_per_sm=64                                       | 64      1      128     8          1
# Whole sectors of a row of the weight.
transposed outputs_per_sm>=24 outputs_per_sm<=32 !gated | 32      4      64      8          1
transposed outputs_per_sm>=24                           | 32      4      64      4          .
outputs_per_sm<=16 !gated                               | 16      4      64      8          1
width>4096                                              | 16      4      64      6          .
                                                        | 16      4      64      4          .
"""

# From 33 to 128 rows. Each program reads all of x, so wider tiles spare the L2 cache.
TALL_DOT = """
when                       | block_n block_k num_warps num_stages late
gated rows<=64             | 64      128     4         4          1
gated outputs_per_sm<=128  | 64      64      8         5          1
outputs_per_sm>64 rows<=64 | 128     128     8         4          1
outputs_per_sm>64          | 128     64      8         4          1
                           | 64      64      4         8          .
"""

# Sums that are split among programs. Decoding takes so long that an SM needs several of those.
SPLIT = """
when               | block_n block_k num_stages per_sm least_columns
quantised rows<=32 | 64      256     2          4      1024
quantised rows<=64 | 64      256     3          2      1024
quantised          | 128     128     4          1      1024
rows<=32           | 64      128     5          1      512
                   | 64      128     4          1      256
"""

# Up to 32 rows times codes.
DECODED_DOT = """
when                                              | block_n chunks block_k num_stages
outputs_per_sm>=64 !nibbles !float32              | 64      1      256     3
outputs_per_sm>=64 gated                          | 64      1      128     4
outputs_per_sm>=64                                | 64      1      128     3
transposed outputs_per_sm>=24 width>8192 !nibbles | 32      4      256     4
transposed outputs_per_sm>=24                     | 32      4      128     4
width>8192 !nibbles !float32                      | 16      4      256     4
width>4096                                        | 16      4      128     6
                                                  | 16      4      128     4
"""

# wgmma takes 64 rows of the weight, and at least 16 of x. Chunks make up either. Two programs that
# start early on one SM would leave another without any.
SCALED_DOT = """
when                       | block_n chunks num_stages pdl
rows<=8 outputs_per_sm>=64 | 32      2      4          .
rows<=8 outputs_per_sm>16  | 16      4      4          .
rows<=8                    | 16      4      4          0
outputs_per_sm>64          | 64      1      4          .
outputs_per_sm=64          | 64      1      4          0
outputs_per_sm>32          | 32      2      4          .
                           | 32      2      4          0
"""

# Experts for few tokens. Without `loads`, a step is `even_loads`.
EXPERTS_UP = """
when                                           | block_n n_bytes loads num_warps registers late
# Whole lines of L2.
transposed !quantised !gated                   | .       128     128   4         .         .
transposed                                     | .       64      128   4         .         .
# The assembler would take fewer registers, and load in turns.
!quantised rows=1 steps<=2 gated even_loads>32 | 2       .       .     4         64        .
!quantised rows=1 steps<=2                     | 4       .       .     4         64        .
# With short steps a warp has whole rows. It takes two, since each warp repeats the choice.
!quantised even_loads=32 !gated                | 4       .       .     2         .         .
!quantised even_loads=32 rows<=2               | 4       .       .     2         .         .
# Lookups leave no time to hand x from warp to warp.
codebook !gated                                | 16      .       32    4         .         1
gated even_loads>32                            | 2       .       .     4         .         .
                                               | 4       .       .     4         .         .
"""

# With fewer than two programs for each SM, each needs more loads.
EXPERTS_DOWN = """
when                                          | block_n n_bytes loads num_warps registers
transposed !quantised n_bytes_per_sm<128      | .       64      256   16        .
transposed                                    | .       64      128   4         .
# One step for each expert.
!quantised rows=1 row_loads>192 row_loads<256 | 1       .       256   4         64
!quantised rows=1 row_loads=64                | 4       .       .     8         64
!quantised                                    | 8       .       .     8         128
codebook !gated                               | 4       .       32    1         .
                                              | 8       .       .     8         .
"""
