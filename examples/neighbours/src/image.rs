//! The `image` crate's buffers are `Vec`s.

use arrow_device::Tensor;
use image::RgbImage;

use crate::Result;

pub fn from_image(image: RgbImage) -> Result<Tensor> {
    let shape = [image.height() as usize, image.width() as usize, 3];
    Ok(Tensor::from_vec(image.into_raw(), &shape)?)
}

pub fn to_image(tensor: Tensor) -> Result<RgbImage> {
    let &[height, width, 3] = tensor.shape() else { return Err("it is no RGB image".into()) };
    let pixels = tensor.into_vec_or_copy()?;
    Ok(RgbImage::from_raw(width.try_into()?, height.try_into()?, pixels)
        .ok_or("it is too large")?)
}
