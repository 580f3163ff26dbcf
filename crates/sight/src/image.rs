//! A picture in a prompt. It stays a file until the tower looks at it, so one that waits takes little memory.

use std::sync::Arc;

use dipper_media::{Filter, Picture, Translucent};
use sha2::{Digest, Sha256};

use crate::{Error, Lens, Result};

/// A picture's file, and how it will be seen.
#[derive(Clone, Debug)]
pub struct Image {
    /// What messages call it.
    name: String,
    file: Arc<[u8]>,
    lens: Lens,
    size: [usize; 2],
    scaled: [usize; 2],
    digest: [u8; 32],
}

impl Image {
    /// Reads only the header of a PNG, JPEG or WebP file.
    pub fn new(name: &str, file: Arc<[u8]>, lens: &Lens) -> Result<Self> {
        let size @ [width, height] = Translucent::size(&file).map_err(|reason| unreadable(name, &reason))?;
        if width * height > lens.most_pixels() {
            let limit = lens.most_pixels();
            return Err(Error::Input(format!(
                "{name} has {width}×{height} pixels, and the limit is {limit}; scale it down"
            )));
        }
        let (scaled, Lens { means, deviations, chessboard, .. }) = (lens.fit(size), lens);
        let settings = format!("{scaled:?} {means:?} {deviations:?} {} {:?}\n", chessboard.square, chessboard.greys);
        let digest = Sha256::new_with_prefix(settings).chain_update(&file).finalize().into();
        Ok(Self { name: name.to_owned(), file, lens: *lens, size, scaled, digest })
    }

    /// Its width and height when it stands upright, before any scaling.
    pub fn size(&self) -> [usize; 2] {
        self.size
    }

    /// The positions that it takes in a prompt.
    pub fn tokens(&self) -> usize {
        self.lens.tokens(self.scaled)
    }

    /// Stands for its contents and their preparation, and so for its rows.
    pub fn digest(&self) -> [u8; 32] {
        self.digest
    }

    /// Fails if the rest of the file is damaged.
    pub fn check(&self) -> Result<()> {
        self.decode().map(drop)
    }

    /// Its pixels as the tower gets them.
    pub fn patches(&self) -> Result<Patches> {
        let ([width, height], board) = (self.scaled, self.lens.chessboard);
        let picture = self.decode()?.resize(width, height, Filter::Cubic);
        let picture = picture.over(|[row, column]| board.greys[(row / board.square + column / board.square) % 2]);
        Ok(Patches { picture, lens: self.lens, grid: self.lens.grid(self.scaled) })
    }

    fn decode(&self) -> Result<Translucent> {
        Translucent::decode(&self.file).map_err(|reason| unreadable(&self.name, &reason))
    }
}

fn unreadable(name: &str, reason: &str) -> Error {
    Error::Input(format!("cannot read {name}: {reason}"))
}

/// A prepared picture.
pub struct Patches {
    picture: Picture,
    lens: Lens,
    /// The rows and columns of its patches.
    pub grid: [usize; 2],
}

impl Patches {
    /// Appends the patch at a `[row, column]`, as `[channel, y, x]`. Beyond the picture's edges it is black.
    pub fn push(&self, [row, column]: [usize; 2], values: &mut Vec<f32>) {
        let (Picture { width, height, pixels }, Lens { patch, means, deviations, .. }) = (&self.picture, self.lens);
        for channel in 0..3 {
            for y in row * patch..(row + 1) * patch {
                values.extend((column * patch..(column + 1) * patch).map(|x| {
                    let byte = if y < *height && x < *width { pixels[(y * width + x) * 3 + channel] } else { 0 };
                    (f32::from(byte) / 255.0 - means[channel]) / deviations[channel]
                }));
            }
        }
    }
}
