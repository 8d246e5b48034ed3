//! A library's own image type: made from a `Vec` and an allocator, stored in Arrow, and the same `Vec` again.

use std::sync::Arc;

use arrow_device::arrow_array::ArrayRef;
use arrow_device::arrow_schema::Field;
use arrow_device::{Allocator, Error, Pool, Rejected, Tensor};

type Pixel = [u8; 3];

#[derive(Debug)]
struct Image(Tensor);

impl Image {
    fn from_vec(
        pixels: Vec<Pixel>,
        size: [usize; 2],
        allocator: Arc<dyn Allocator>,
    ) -> Result<Self, Rejected<Vec<Pixel>>> {
        Ok(Self(Tensor::from_vec_of_arrays(pixels, &size)?.with_allocator(allocator)))
    }

    /// A new image, whose memory comes from this one's allocator.
    fn mirrored(&self) -> Result<Self, Error> {
        self.0.slice(1, .., -1)?.contiguous().map(Self)
    }

    fn into_arrow(self) -> Result<(Field, ArrayRef), Error> {
        Ok(self.0.into_arrow("scanline")?)
    }

    fn into_vec(self) -> Result<Vec<Pixel>, Rejected<Self>> {
        self.0.into_vec_of_arrays().map_err(|rejected| {
            let (tensor, error) = rejected.into_parts();
            Rejected::new(Self(tensor), error)
        })
    }
}

fn main() -> Result<(), Error> {
    let (pixels, pool) = (vec![[255, 0, 0]; 480 * 640], Arc::new(Pool::new(1 << 20)));
    let before = (pixels.as_ptr(), pixels.capacity());

    let (field, column) = Image::from_vec(pixels, [480, 640], pool.clone())?.into_arrow()?;
    let image = Image(Tensor::from_arrow(&field, column.clone())?);
    let _mirrored = image.mirrored()?;
    println!("its mirror image took {} bytes from its pool", pool.stats().used_bytes);

    // While Arrow holds the memory too, the image is handed back.
    let image = image.into_vec().expect_err("it is shared").into_inner();
    drop(column);
    let pixels = image.into_vec()?;
    assert_eq!(((pixels.as_ptr(), pixels.capacity()), pool.stats().misses), (before, 1));
    println!("the same Vec came back from Arrow");
    Ok(())
}
