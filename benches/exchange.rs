//! What tracking an owner costs, beside Arrow's and dlpark's own trips.
#![allow(missing_docs, reason = "criterion's macros make public functions")]

use std::hint::black_box;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use arrow_buffer::Buffer;
use arrow_device::{DeviceBuffer, Tensor};
use criterion::{Criterion, criterion_group, criterion_main};
use dlpark::DlpackElement;
use dlpark::ffi::DLDevice;

fn untracked(values: Vec<u8>) -> Vec<u8> {
    black_box(Buffer::from_vec(values)).into_vec().unwrap()
}

fn tracked(values: Vec<u8>) -> Vec<u8> {
    DeviceBuffer::from(black_box(DeviceBuffer::from_vec(values).into_arrow().unwrap()))
        .into_vec()
        .unwrap()
}

/// The time of the slowest of `threads`, each making `trips` with a `Vec` of its own.
fn time(
    trip: impl Fn(Vec<u8>) -> Vec<u8> + Sync,
    bytes: usize,
    threads: usize,
    trips: u64,
) -> Duration {
    let start = Barrier::new(threads);
    let run = || {
        let mut values = vec![0; bytes];
        start.wait();
        let clock = Instant::now();
        for _ in 0..trips {
            values = trip(values);
        }
        clock.elapsed()
    };
    std::thread::scope(|scope| {
        let running: Vec<_> = (0..threads).map(|_| scope.spawn(run)).collect();
        running.into_iter().map(|thread| thread.join().unwrap()).max().unwrap()
    })
}

fn round_trip(c: &mut Criterion) {
    for (case, bytes, alive, threads) in [
        ("1 KiB", 1 << 10, 0, 1),
        ("1 GiB", 1 << 30, 0, 1),
        ("a million alive", 1 << 10, 1_000_000, 1),
        ("two threads", 1 << 10, 0, 2),
    ] {
        let _alive: Vec<_> = (0..alive)
            .map(|_| DeviceBuffer::from_vec(vec![0_u8; 8]).into_arrow().unwrap())
            .collect();
        let mut group = c.benchmark_group(format!("Vec to Buffer to Vec, {case}"));
        group.bench_function("baseline", |b| {
            b.iter_custom(|trips| time(untracked, bytes, threads, trips))
        });
        group.bench_function("ours", |b| {
            b.iter_custom(|trips| time(tracked, bytes, threads, trips))
        });
    }
}

/// Both sides export shared memory of rank 2 and release the export.
fn export(c: &mut Criterion) {
    let mut group = c.benchmark_group("DLPack export");
    let (values, shape, strides) = (Arc::new(vec![0_f32; 12]), vec![3_i64, 4], vec![4_i64, 1]);
    group.bench_function("baseline", |b| {
        b.iter(|| {
            let metadata =
                dlpark::metadata::Dynamic::new(black_box(&shape[..]), black_box(&strides[..]));
            let mut export = metadata.initialize(Arc::clone(black_box(&values))).unwrap();
            export
                .set_data(values.as_ptr().cast_mut().cast())
                .set_dtype(f32::DTYPE)
                .set_device(DLDevice::CPU);
            // SAFETY: the descriptor is that of `values`, which it holds.
            unsafe { export.finish() }
        });
    });
    let tensor = Tensor::from_vec(vec![0_f32; 12], &[3, 4]).unwrap();
    group.bench_function("ours", |b| b.iter(|| black_box(&tensor).to_dlpack().unwrap()));
    group.bench_function("ours, of a clone", |b| {
        b.iter(|| black_box(&tensor).clone().into_dlpack().unwrap())
    });
}

criterion_group!(benches, round_trip, export);
criterion_main!(benches);
