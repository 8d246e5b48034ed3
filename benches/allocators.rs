//! The pool beside fresh memory, and how splitting grows.
#![allow(missing_docs, reason = "criterion's macros make public functions")]

use std::hint::black_box;
use std::mem::MaybeUninit;
use std::sync::Arc;

use arrow_device::{Block, DType, Device, Pool, Request, Tensor};
use criterion::{Criterion, criterion_group, criterion_main};

fn fill(c: &mut Criterion) {
    const BYTES: usize = 64_000_000;
    let mut group = c.benchmark_group("fill 64 MB");
    group.bench_function("baseline", |b| b.iter(|| vec![black_box(1_u8); BYTES]));
    let (pool, request) =
        (Arc::new(Pool::new(2 * BYTES)), Request::new(&[BYTES], DType::U8, Device::Cpu).unwrap());
    group.bench_function("ours", |b| {
        b.iter(|| {
            let mut block = Block::allocate(&request, pool.clone()).unwrap();
            block.as_uninit_mut().unwrap().fill(MaybeUninit::new(black_box(1)));
            block
        });
    });
    assert!(pool.stats().idle_bytes <= 2 * BYTES);
}

fn split(c: &mut Criterion) {
    let mut group = c.benchmark_group("split into row blocks");
    for blocks in [1_000, 10_000, 100_000] {
        let mut tensor = Tensor::zeros(&[blocks * 4, 16], DType::F32, Device::Cpu).unwrap();
        // 7919 is prime, so this visits every block, out of order.
        let starts = (0..blocks).map(|block| block * 7919 % blocks * 4);
        let parts: Vec<_> =
            starts.map(|start| tensor.layout().slice(0, start..start + 4, 1).unwrap()).collect();
        group.bench_function(blocks.to_string(), |b| {
            b.iter(|| tensor.split_mut::<f32>(&parts).unwrap().len())
        });
    }
}

criterion_group!(benches, fill, split);
criterion_main!(benches);
