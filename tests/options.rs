//! The manual's table of options, cell by cell, against what each call does.

mod common;

use std::sync::Arc;

use arrow_array::{ArrayRef, BinaryArray};
use arrow_device::{CopyPolicy, DType, Device, Error, Options, Pool, Tensor};
use common::floats;
use common::options::{call, lists, table};

/// What a call does with one option, in the table's words.
fn behaviour(name: &str, option: &str) -> &'static str {
    let (base, pool) = (Options::new(), Arc::new(Pool::new(1 << 20)));
    let run = |options: &Options, with_null| call(name, options, &lists(with_null), Device::Cpu);
    let summary = |tensor: Tensor| (tensor.dtype(), tensor.shape().to_vec(), floats(&tensor));
    let changes = |options: Options, with_null| match run(&options, with_null).map(summary) {
        Err(_) => "refuses",
        Ok(found) if run(&base, with_null).map(summary).ok().as_ref() == Some(&found) => "no use",
        Ok(_) => "honours",
    };
    let allocates = |policy| {
        let before = pool.stats();
        let outcome = run(&base.clone().copy(policy).allocator(pool.clone()), false);
        outcome.map(|_| pool.stats().hits + pool.stats().misses > before.hits + before.misses)
    };
    match option {
        "dtype" => changes(base.clone().dtype(DType::F64), false),
        "fill" => changes(base.clone().fill(9), true),
        "row_shape" => changes(base.clone().row_shape(&[2, 2]), false),
        "stored" => {
            let bytes: ArrayRef = Arc::new(BinaryArray::from_vec(vec![&[1; 4], &[2; 4]]));
            let read = |options: &Options| call(name, options, &bytes, Device::Cpu).is_ok();
            match (read(&base), read(&base.clone().stored(DType::U8))) {
                (_, false) => "refuses",
                (false, true) => "honours",
                (true, true) => "no use",
            }
        }
        "allocator" if allocates(CopyPolicy::Always).unwrap() => "honours",
        "allocator" => "no use",
        "copy" => match (allocates(CopyPolicy::Never), allocates(CopyPolicy::Always).unwrap()) {
            (Err(Error::CopyRequired { .. }), true) => "refuses `Never`",
            (Ok(false), true) => "honours",
            (outcome, always) => {
                assert_eq!(outcome.unwrap(), always);
                "no use"
            }
        },
        _ => panic!("the table has an option that is not tested: {option}"),
    }
}

#[test]
fn each_call_treats_each_option_as_the_manual_says() {
    let mut cells = 0;
    for (name, option, stated) in table() {
        // A stream's effect shows only on a device, so the CUDA tests check that column.
        if option != "stream" {
            assert_eq!(behaviour(name, option), stated, "{name} with {option}");
            cells += 1;
        }
    }
    assert!(cells >= 84);
}
