//! Prints the rate of expert-sized direct reads from a large file: `rate FILE SECONDS`.
//!
//! Compare `fio --name=x --filename=FILE --direct=1 --rw=randread --bs=16m --ioengine=io_uring --iodepth=4`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().collect();
    let [_, file, seconds] = &arguments[..] else { return Err("usage: rate FILE SECONDS".into()) };
    println!("{:.2} GB/s", dipper_disk::measure(file.as_ref(), seconds.parse()?)? / 1e9);
    Ok(())
}
