//! What the crate asks of the global allocator, which this file replaces to count and to cap.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use arrow_device::{
    AlignedAllocator, ArrowOptions, DType, Device, DeviceBuffer, Error, Options, Pool, Tensor,
};
use common::arange;

struct Audited;

#[global_allocator]
static HEAP: Audited = Audited;
static LIVE: AtomicIsize = AtomicIsize::new(0);
static PEAK: AtomicIsize = AtomicIsize::new(0);
static LARGEST_ALLOWED: AtomicUsize = AtomicUsize::new(usize::MAX);

thread_local! {
    static CALLS: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: every call is passed on to the system's allocator, or fails.
unsafe impl GlobalAlloc for Audited {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() > LARGEST_ALLOWED.load(Relaxed) {
            return std::ptr::null_mut();
        }
        CALLS.set(CALLS.get() + 1);
        PEAK.fetch_max(
            LIVE.fetch_add(layout.size() as isize, Relaxed) + layout.size() as isize,
            Relaxed,
        );
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size() as isize, Relaxed);
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(ptr, layout) }
    }
}

/// The figures are the whole process', so these tests take turns.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

#[test]
fn a_dlpack_export_makes_exactly_one_allocation() {
    let _turn = alone();
    for rank in [0, 1, 2, 4, 9] {
        let tensor = arange(&vec![2; rank]);
        let before = CALLS.get();
        let export = tensor.into_dlpack().unwrap();
        assert_eq!(CALLS.get() - before, 1);
        assert_eq!(export.validate().unwrap().shape().len(), rank);
    }
}

#[test]
fn the_registrys_memory_follows_the_live_buffers() {
    const COUNT: isize = 200_000;
    let _turn = alone();
    let mut buffers = Vec::with_capacity(COUNT as usize);
    let start = LIVE.load(Relaxed);
    buffers.extend((0..COUNT).map(|_| DeviceBuffer::from_vec(vec![0_u8]).into_arrow().unwrap()));
    let full = LIVE.load(Relaxed) - start;
    assert!(full < COUNT * 320, "{full}");
    buffers.truncate(COUNT as usize / 100);
    assert!(LIVE.load(Relaxed) - start < full / 50);
    buffers.clear();
    assert!(LIVE.load(Relaxed) - start < 128 << 10);
}

#[test]
fn under_a_cap_on_memory_allocations_are_errors() {
    let _turn = alone();
    let large = Tensor::from(vec![0_u8; 4 << 20]);
    let (field, array) = large.clone().into_arrow("x").unwrap();
    let column = arrow_device::Column::new(field, [array.clone(), array]);
    LARGEST_ALLOWED.store(3 << 20, Relaxed);
    let outcomes = [
        Tensor::zeros(large.shape(), DType::U8, Device::Cpu).map(drop),
        Tensor::zeros_in(
            large.shape(),
            DType::U8,
            Device::Cpu,
            Arc::new(AlignedAllocator::default()),
        )
        .map(drop),
        Tensor::zeros_in(large.shape(), DType::U8, Device::Cpu, Arc::new(Pool::new(1 << 30)))
            .map(drop),
        large.contiguous_with(&Options::new().dtype(DType::F32)).map(drop),
        large.clone().make_mut::<u8>().map(drop),
        large.to_vec::<u8>().map(drop),
        large.clone().into_vec_or_copy::<u8>().map(drop).map_err(Error::from),
        column.to_tensor(&Options::new()).map(drop),
        column.validity(&Options::new()).map(drop),
    ];
    LARGEST_ALLOWED.store(usize::MAX, Relaxed);
    for outcome in outcomes {
        assert_error!(outcome, Error::OutOfMemory { .. });
    }
}

#[test]
fn a_copy_needs_its_output_and_little_else() {
    use arrow_device::{Column, Order, PadOptions, Table};
    let _turn = alone();
    let numbers = arange(&[400_000]).into_arrow("n").unwrap();
    let lists = ArrowOptions::new().kind(arrow_device::ColumnKind::List);
    let batch =
        common::batch([numbers, arange(&[400_000, 8]).into_arrow_with("list", &lists).unwrap()]);
    let batches: Vec<_> = (0..40).map(|chunk| batch.slice(chunk * 10_000, 10_000)).collect();
    let (table, column) =
        (Table::from_batches(&batches).unwrap(), Column::from_batches(&batches, "list").unwrap());
    let (transposed, wide) =
        (arange(&[2000, 2000]).permute(&[1, 0]).unwrap(), Options::new().dtype(DType::F64));
    let copies: [&dyn Fn() -> Vec<Tensor>; 5] = [
        &|| vec![table.to_matrix(Order::RowMajor, &wide).unwrap()],
        &|| vec![table.to_matrix(Order::ColumnMajor, &wide).unwrap()],
        &|| vec![column.to_tensor(&wide).unwrap()],
        &|| <[_; 2]>::from(column.pad(&PadOptions::new(), &wide).unwrap()).into(),
        &|| vec![transposed.contiguous_with(&wide).unwrap()],
    ];
    for copy in copies {
        let start = LIVE.load(Relaxed);
        PEAK.store(start, Relaxed);
        let output: usize = copy().iter().map(|tensor| tensor.len() * tensor.dtype().size()).sum();
        assert!(output > 24 << 20 && PEAK.load(Relaxed) - start < output as isize + (2 << 20));
    }
}

#[test]
fn a_loaders_peak_is_set_by_its_window_and_not_by_its_source() {
    use arrow_device::loader::{Loader, LoaderOptions};
    let _turn = alone();
    let peak = |chunks: usize| {
        let chunk = || common::batch([arange(&[1000, 64]).into_arrow("x").unwrap()]);
        let source = arrow_array::RecordBatchIterator::new(
            (0..chunks).map(move |_| Ok(chunk())),
            chunk().schema(),
        );
        let start = LIVE.load(Relaxed);
        PEAK.store(start, Relaxed);
        let mut loader =
            Loader::from_reader(source, LoaderOptions::new(100).shuffle(true).window(4000))
                .unwrap();
        assert_eq!(loader.epoch(0).unwrap().count(), chunks * 10);
        PEAK.load(Relaxed) - start
    };
    let (short, long) = (peak(20), peak(200));
    assert!(long < short + short / 8 && long < 6000 * 256, "{short} and {long}");
}

#[cfg(feature = "files")]
#[test]
fn a_loaders_peak_is_set_by_its_window_even_in_one_huge_row_group() {
    use arrow_device::loader::{Loader, LoaderOptions};
    let (_turn, folder) = (alone(), tempfile::tempdir().unwrap());
    let peak = |rows: usize, is_parquet: bool| {
        let (path, batch) = (
            folder.path().join("data"),
            common::batch([arange(&[rows, 256]).into_arrow("x").unwrap()]),
        );
        let file = std::fs::File::create(&path).unwrap();
        if is_parquet {
            let plain = parquet::file::properties::WriterProperties::builder()
                .set_dictionary_enabled(false);
            let mut writer =
                parquet::arrow::ArrowWriter::try_new(file, batch.schema(), Some(plain.build()))
                    .unwrap();
            writer.write(&batch).and_then(|()| writer.close()).unwrap();
        } else {
            let mut writer = arrow_ipc::writer::FileWriter::try_new(file, &batch.schema()).unwrap();
            writer.write(&batch).and_then(|()| writer.finish()).unwrap();
        }
        drop(batch);
        let start = LIVE.load(Relaxed);
        PEAK.store(start, Relaxed);
        let options = LoaderOptions::new(100).shuffle(true).window(1700).prefetch(0);
        assert_eq!(
            Loader::from_files([path], options).unwrap().epoch(0).unwrap().count(),
            rows / 100
        );
        PEAK.load(Relaxed) - start
    };
    for is_parquet in [true, false] {
        let (short, long) = (peak(8_000, is_parquet), peak(80_000, is_parquet));
        assert!(long < short + short / 3 && long < 20 << 20, "{short} and {long}");
    }
}

#[test]
fn a_small_matrix_takes_no_allocation_for_each_column() {
    use arrow_device::arrow_array::{
        ArrayRef, BooleanArray, Float32Array, Int64Array, RecordBatch,
    };
    use arrow_device::{Order, Table};
    let _turn = alone();
    let column = |index: usize| -> ArrayRef {
        match index % 3 {
            0 => Arc::new(Float32Array::from(vec![0.5; 64])),
            1 => Arc::new(Int64Array::from_iter((0..64).map(|row| (row > 0).then_some(row)))),
            _ => Arc::new(BooleanArray::from(vec![true; 64])),
        }
    };
    let [few, many] = [48, 1000].map(|width| {
        let batch =
            RecordBatch::try_from_iter((0..width).map(|it| (it.to_string(), column(it)))).unwrap();
        let (options, before) = (Options::new().dtype(DType::F32).fill(-1), CALLS.get());
        let matrix = Table::from(batch).to_matrix(Order::RowMajor, &options).unwrap();
        let calls = CALLS.get() - before;
        assert_eq!(matrix.as_slice::<f32>().unwrap()[..3], [0.5, -1.0, 1.0]);
        calls
    });
    assert!(many <= few + 1 && few < 16, "{few}, {many}");
}
