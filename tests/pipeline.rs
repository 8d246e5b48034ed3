//! The pipeline example, under its counting allocator.

#[allow(dead_code, reason = "its `main` is not run here")]
#[path = "../examples/pipeline.rs"]
mod pipeline;

#[test]
fn a_warm_producer_allocates_no_buffer() {
    let [cold, warm] = pipeline::count_buffers(8192, 20);
    assert_eq!((cold, warm), (25, 0), "five batches of five buffers, and then none");
}
