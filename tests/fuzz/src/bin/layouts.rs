//! Any layout and any chain of changes to it, beside a plain list of its positions.
#![no_main]

use std::collections::HashSet;

use arbitrary::{Result, Unstructured};
use arrow_device::ndarray::ArrayViewD;
use arrow_device::{ArrowOptions, DType, DeviceBuffer, Error, Layout, Options, Tensor};
use fuzz::{MOST_LISTED, indices, number, positions, read_back};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // An error means only that the input ran out.
    _ = run(&mut Unstructured::new(bytes));
});

/// The buffer holds this many elements, each its own position.
const ROOM: usize = 600;

fn numbers(input: &mut Unstructured<'_>, count: usize, most: i64) -> Result<Vec<usize>> {
    (0..count).map(|_| Ok(number(input, 0..=most)? as usize)).collect()
}

fn layout(input: &mut Unstructured<'_>) -> Result<Option<Layout>> {
    let rank = input.int_in_range(0..=6)?;
    let shape = numbers(input, rank, 18)?;
    let strides: Vec<isize> =
        (0..rank).map(|_| Ok(number(input, -40..=40)? as isize)).collect::<Result<_>>()?;
    let offset = number(input, 0..=300)? as usize;
    let layout = Layout::strided(&shape, &strides, offset).ok();
    if let Some(found) = layout.as_ref().and_then(listed) {
        assert_eq!(found, positions(&shape, &strides, offset as i128));
        assert!(found.iter().all(|&position| (0..=isize::MAX as i128).contains(&position)));
    }
    Ok(layout)
}

fn listed(layout: &Layout) -> Option<Vec<i128>> {
    (layout.len() <= MOST_LISTED)
        .then(|| positions(layout.shape(), layout.strides(), layout.offset() as i128))
}

/// Applies one change, and checks that each new index leads to the old one that it should.
fn change(input: &mut Unstructured<'_>, old: &Layout) -> Result<Option<Layout>> {
    type Source = Box<dyn Fn(usize, Vec<usize>) -> Vec<usize>>;
    let (rank, axis) = (old.rank(), number(input, 0..=5)? as usize);
    let shape = old.shape().to_vec();
    let new_rank = input.int_in_range(0..=6)?;
    let (new, source): (_, Source) = match input.int_in_range(0..=4)? {
        0 => {
            let axes = numbers(input, rank, rank as i64)?;
            let new = old.permute(&axes);
            let place = move |axis| axes.iter().position(|&other| other == axis).unwrap();
            (new, Box::new(move |_, index| (0..rank).map(|axis| index[place(axis)]).collect()))
        }
        1 => {
            let (ends, step) = (numbers(input, 2, 18)?, number(input, -3..=3)? as isize);
            let new = old.slice(axis, ends[0]..ends[1], step);
            let source = move |_, mut index: Vec<usize>| {
                let first = if step > 0 { ends[0] } else { ends[1] - 1 };
                index[axis] = (first as isize + index[axis] as isize * step) as usize;
                index
            };
            (new, Box::new(source))
        }
        2 => {
            let at = number(input, 0..=18)? as usize;
            let source =
                move |_, index: Vec<usize>| [&index[..axis], &[at], &index[axis..]].concat();
            (old.select(axis, at), Box::new(source))
        }
        3 => {
            let source = move |_, index: Vec<usize>| {
                let own = index[index.len() - rank..].iter().zip(&shape);
                own.map(|(&i, &extent)| i.min(extent - 1)).collect()
            };
            (old.broadcast(&numbers(input, new_rank, 18)?), Box::new(source))
        }
        _ => {
            let source = move |flat: usize, _| {
                let inner = |axis: usize| shape[axis + 1..].iter().product::<usize>();
                (0..rank).map(|axis| flat / inner(axis) % shape[axis]).collect()
            };
            (old.reshape(&numbers(input, new_rank, 18)?), Box::new(source))
        }
    };
    let Ok(new) = new else { return Ok(None) };
    if let Some(found) = listed(&new) {
        let position = |(flat, index)| {
            let steps = source(flat, index).into_iter().zip(old.strides());
            old.offset() as i128 + steps.map(|(i, &by)| i as i128 * by as i128).sum::<i128>()
        };
        assert!(indices(new.shape()).into_iter().enumerate().map(position).eq(found));
    }
    Ok(Some(new))
}

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let Some(mut current) = layout(input)? else { return Ok(()) };
    for _ in 0..input.int_in_range(0..=4)? {
        current = change(input, &current)?.unwrap_or(current);
    }
    let values = || (0..ROOM as i32).collect::<Vec<_>>();
    let tensor = Tensor::new(DeviceBuffer::from_vec(values()), DType::I32, current.clone());
    let Some(expected) = listed(&current) else {
        // Too many to list, so only what reads nothing is tried.
        _ = tensor.map(|tensor| (tensor.reinterpret(DType::I64), tensor.into_dlpack()));
        return Ok(());
    };
    assert_eq!(tensor.is_ok(), expected.iter().all(|&position| position < ROOM as i128));
    let Ok(tensor) = tensor else { return Ok(()) };
    let expected: Vec<i32> = expected.iter().map(|&position| position as i32).collect();
    read_every_way(tensor, &expected);

    let parts = [current, layout(input)?.unwrap_or(Layout::row_major(&[0]).unwrap())];
    let Some(other) = listed(&parts[1]) else { return Ok(()) };
    let all: Vec<i128> = expected.iter().map(|&position| position.into()).chain(other).collect();
    let disjoint = all.iter().collect::<HashSet<_>>().len() == all.len();
    match Tensor::from(values()).split_mut::<i32>(&parts) {
        Ok(_) => assert!(disjoint && all.iter().all(|&position| position < ROOM as i128)),
        Err(Error::Overlap { .. }) => assert!(!disjoint),
        Err(_) => assert!(all.iter().any(|&position| position >= ROOM as i128)),
    }
    Ok(())
}

fn read_every_way(tensor: Tensor, expected: &[i32]) {
    assert_eq!(tensor.to_vec::<i32>().unwrap(), expected);
    assert!(tensor.view::<i32>().unwrap().iter().eq(expected));
    assert!(ArrayViewD::from(tensor.view::<i32>().unwrap()).iter().eq(expected));
    // A wider element makes an empty tensor's other axes no larger.
    let wide = tensor.contiguous_with(&Options::new().dtype(DType::I64)).unwrap();
    assert!(wide.to_vec::<i64>().unwrap().iter().map(|&value| value as i32).eq(expected.to_vec()));
    if let Ok(bytes) = tensor.reinterpret(DType::U8) {
        let expected: Vec<u8> = expected.iter().flat_map(|value| value.to_ne_bytes()).collect();
        assert_eq!(bytes.to_vec::<u8>().unwrap(), expected);
    }
    let options = ArrowOptions::new().permuted(true);
    if let Ok((field, array)) = tensor.clone().into_arrow_with("x", &options)
        && let Some(again) = read_back(&tensor, &field, array)
    {
        assert_eq!(
            (again.shape(), &again.to_vec::<i32>().unwrap()[..]),
            (tensor.shape(), expected)
        );
    }
    // SAFETY: our own export.
    let tensor = unsafe { Tensor::from_dlpack(tensor.into_dlpack().unwrap()) }.unwrap();
    match tensor.into_ndarray::<i32>() {
        Ok(array) => assert!(array.iter().eq(expected)),
        Err(refused) => {
            assert_eq!(refused.into_inner().into_vec_or_copy::<i32>().unwrap(), expected)
        }
    }
}
