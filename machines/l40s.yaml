# From data sheets: nothing here was measured. `vit_train measure` gives your own machine's figures.
# Peaks: 91.6 TFLOP/s in fp32, 183 in TF32 and 362 in 16 bits; memory 864 GB/s; PCIe 32 GB/s each way.
# Assumed: one network card for a host, and the latencies; that matmuls reach 70% of the peak, attention 25%, and memory and
# links 80%; that a matmul's operands take their time besides; that libraries take 4 GiB.
description: 4 x L40S 48 GB a host, PCIe 4.0 and 100 Gbit/s, from data sheets
device: cuda
ranks_per_host: 4
memory_gib: 41
operation_us: 3
memory_gb_per_second: 691
dropout_giga_per_second: 1830
product_gflops:
  sizes: [64, 256, 1024, 4096, 16384]
  fp32: [6610, 20200, 41500, 56400, 62000]
  tf32: [6970, 24000, 61400, 101000, 120000]
  bf16: [13900, 47800, 122000, 200000, 237000]
  fp16: [13900, 47800, 122000, 200000, 237000]
attention_gflops:
  fp32: 22900
  tf32: 22900
  bf16: 90500
  fp16: 90500
peak_gflops:
  fp32: 91600
  tf32: 183000
  bf16: 362000
  fp16: 362000
within_host:
  latency_us: 5
  gb_per_second: 25.6
between_hosts:
  latency_us: 8
  gb_per_second: 2.5
