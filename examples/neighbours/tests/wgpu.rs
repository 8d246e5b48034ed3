//! The wgpu recipe on whichever adapter the machine has. `.ci/deep wgpu` installs one that needs no GPU.

use std::sync::{Arc, LazyLock};

use arrow_device::arrow_array::cast::AsArray;
use arrow_device::arrow_array::types::{Float32Type, Int32Type};
use arrow_device::arrow_array::{
    ArrayRef, BooleanArray, Float32Array, Int32Array, ListArray, RecordBatch, StringArray,
};
use arrow_device::arrow_schema::{DataType, Field};
use arrow_device::loader::{Loader, LoaderOptions, Output};
use arrow_device::{
    ArrowOptions, Backend, CopyPolicy, Device, DeviceArray, Options, PadOptions, Tensor,
};
use neighbours::{Result, wgpu::Gpu};

static GPU: LazyLock<Arc<Gpu>> = LazyLock::new(|| {
    let instance = wgpu::Instance::default();
    let adapter = pollster::block_on(instance.request_adapter(&Default::default())).unwrap();
    println!("on {}", adapter.get_info().name);
    let (device, queue) = pollster::block_on(adapter.request_device(&Default::default())).unwrap();
    Arc::new(Gpu { device, queue })
});

fn up() -> Options {
    Options::new().backend(GPU.clone())
}

fn batch(rows: i32) -> Result<RecordBatch> {
    let each = || (0..rows).map(|row| (row % 5 != 3).then_some(row));
    let tokens = (0..rows).map(|row| Some((0..row % 4).map(Some)));
    Ok(RecordBatch::try_from_iter([
        ("id", Arc::new(Int32Array::from_iter_values(0..rows)) as ArrayRef),
        ("name", Arc::new(StringArray::from_iter(each().map(|it| Some(format!("é{}", it?)))))),
        ("flag", Arc::new(BooleanArray::from_iter(each().map(|it| Some(it? % 2 == 0))))),
        ("tokens", Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(tokens))),
    ])?)
}

const SQUARE: &str = "
    @group(0) @binding(0) var<storage, read_write> values: array<f32>;
    @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3<u32>) {
        if id.x < arrayLength(&values) { values[id.x] *= values[id.x]; }
    }";

fn square(values: &wgpu::Buffer) {
    let source = wgpu::ShaderSource::Wgsl(SQUARE.into());
    let shader = wgpu::ShaderModuleDescriptor { label: None, source };
    let Gpu { device, queue } = &**GPU;
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &device.create_shader_module(shader),
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    });
    let bindings = device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: None,
        layout: &pipeline.get_bind_group_layout(0),
        entries: &[wgpu::BindGroupEntry { binding: 0, resource: values.as_entire_binding() }],
    });
    let mut encoder = device.create_command_encoder(&Default::default());
    let mut pass = encoder.begin_compute_pass(&Default::default());
    pass.set_pipeline(&pipeline);
    pass.set_bind_group(0, &bindings, &[]);
    pass.dispatch_workgroups(values.size().div_ceil(4 * 64) as u32, 1, 1);
    drop(pass);
    queue.submit([encoder.finish()]);
}

#[test]
fn a_shader_changes_a_column() -> Result<()> {
    let values = Float32Array::from_iter_values((0..1000).map(|it| it as f32));
    let field = Field::new("x", DataType::Float32, false);
    let column = DeviceArray::from_arrow(field, Arc::new(values))?;
    let there = column.to_device_with(GPU.device(), &up())?;

    square(there.to_tensor(&Options::new())?.backend_buffer().unwrap().0);

    let back = there.to_device(Device::Cpu)?.to_arrow()?;
    let squares = Vec::from_iter((0..1000).map(|it| (it * it) as f32));
    assert_eq!(back.as_primitive::<Float32Type>().values(), &squares);
    Ok(())
}

#[test]
fn a_batch_with_strings_and_nulls_comes_back() -> Result<()> {
    let whole = batch(100)?;
    let upload = |batch| DeviceArray::from_record_batch(batch)?.to_device_with(GPU.device(), &up());
    for rows in [0..100, 3..70, 99..100, 5..5] {
        let part = whole.slice(rows.start, rows.len());
        for there in [upload(part.clone())?, upload(whole.clone())?.slice(rows)?] {
            assert_eq!(there.device(), GPU.device());
            assert_eq!(there.to_device(Device::Cpu)?.to_record_batch()?, part);
        }
    }
    Ok(())
}

#[test]
fn slices_at_every_byte_offset_come_back() -> Result<()> {
    let bytes = Vec::from_iter(1..=13_u8);
    let here = Tensor::from(bytes.clone());
    let there = here.to_device_with(GPU.device(), &up())?;
    for range in (0..6).flat_map(|start| (start..=13).map(move |end| start..end)) {
        let part = there.slice(0, range.clone(), 1)?;
        let copy = part.contiguous_with(&Options::new().copy(CopyPolicy::Always))?;
        let uploaded = here.slice(0, range.clone(), 1)?.to_device_with(GPU.device(), &up())?;
        for tensor in [part, copy, uploaded] {
            assert_eq!(tensor.to_device(Device::Cpu)?.to_vec::<u8>()?, bytes[range.clone()]);
        }
    }
    Ok(())
}

#[test]
fn a_loader_delivers_an_epoch_there() -> Result<()> {
    let epoch = |options: LoaderOptions, device| -> Result<Vec<Vec<i32>>> {
        let options = options.output(Output::column("id"));
        let options = options.output(Output::padded("tokens", PadOptions::new()));
        let mut values = Vec::new();
        for batch in Loader::from_table(batch(100)?.into(), options)?.epoch(0)? {
            let batch = batch?;
            for tensor in [&batch["id"], &batch["tokens"]] {
                assert_eq!(tensor.device(), device);
                values.push(tensor.to_device(Device::Cpu)?.to_vec()?);
            }
        }
        Ok(values)
    };
    let options = LoaderOptions::new(16).shuffle(true).seed(1);
    let found = epoch(options.clone().backend(GPU.clone()), GPU.device())?;
    assert_eq!((found.len(), found), (14, epoch(options, Device::Cpu)?));
    Ok(())
}

#[test]
fn the_same_buffer_returns_after_dlpack_and_the_c_interface() -> Result<()> {
    let through_dlpack = |tensor: Tensor| -> Result<Tensor> {
        // SAFETY: our own export.
        Ok(unsafe { Tensor::from_dlpack(tensor.into_dlpack()?) }?)
    };
    let through_c = |tensor: Tensor| -> Result<Tensor> {
        let (array, schema) = tensor.into_device_array("x", &ArrowOptions::new())?.into_ffi()?;
        // SAFETY: our own export.
        Ok(unsafe { DeviceArray::from_ffi(array, &schema) }?.to_tensor(&Options::new())?)
    };
    for trip in [&through_dlpack as &dyn Fn(_) -> _, &through_c] {
        let there =
            Tensor::from_vec(vec![1_f32; 6], &[2, 3])?.to_device_with(GPU.device(), &up())?;
        let own = there.backend_buffer::<wgpu::Buffer>().unwrap().0.clone();
        assert_ne!(own, GPU.allocate(24)?);
        assert_eq!(trip(there)?.into_owner::<wgpu::Buffer>()?, own);
    }
    Ok(())
}

#[test]
fn a_size_past_the_devices_limit_is_an_error() {
    let size = GPU.device.limits().max_buffer_size as usize + 4;
    let error = Tensor::from(vec![0_u8; size]).to_device_with(GPU.device(), &up()).unwrap_err();
    assert!(error.to_string().contains("maximum buffer size"), "{error}");
}
