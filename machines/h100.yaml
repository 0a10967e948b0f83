# From data sheets: nothing here was measured. `vit_train measure` gives your own machine's figures.
# Peaks: 67 TFLOP/s in fp32, 495 in TF32 and 989 in 16 bits; memory 3,350 GB/s; NVLink 450 GB/s each way.
# Assumed: a network card for each GPU, and the latencies; that matmuls reach 70% of the peak, attention 25%, and memory and
# links 80%; that a matmul's operands take their time besides; that libraries take 4 GiB.
description: 8 x H100 SXM 80 GB a host, NVLink and 8 x 400 Gbit/s, from data sheets
device: cuda
ranks_per_host: 8
memory_gib: 75
operation_us: 3
memory_gb_per_second: 2680
dropout_giga_per_second: 1340
product_gflops:
  sizes: [64, 256, 1024, 4096, 16384]
  fp32: [17800, 33300, 42500, 45700, 46600]
  tf32: [26400, 86000, 197000, 291000, 331000]
  bf16: [52800, 172000, 394000, 582000, 661000]
  fp16: [52800, 172000, 394000, 582000, 661000]
attention_gflops:
  fp32: 16800
  tf32: 16800
  bf16: 247000
  fp16: 247000
peak_gflops:
  fp32: 67000
  tf32: 495000
  bf16: 989000
  fp16: 989000
within_host:
  latency_us: 2
  gb_per_second: 360
between_hosts:
  latency_us: 8
  gb_per_second: 40
