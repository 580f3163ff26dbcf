use std::fs;
use std::net::TcpListener;
use std::path::Path;

use dipper_media::{ClipWriter, Encoder, Filter, Footage, Picture, Result, Sound, upload};
use tempfile::TempDir;

use crate::{assert_alike, assert_refused, clips, fixture, is_rerun, noise, run, tones};

const LOSSLESS: &str = "-c:v ffv1 -c:a pcm_s16le clip.mkv";

fn frame(index: usize) -> Picture {
    noise(34, 18, index as u64)
}

/// Encodes 30 frames of noise and two seconds of sound.
fn film(rate: &str, output: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("frames"), (0..30).flat_map(|index| frame(index).pixels).collect::<Vec<_>>()).unwrap();
    let [left, right] = tones(44100, 88200).channels;
    let samples =
        left.iter().zip(&right).flat_map(|(left, right)| [left, right]).flat_map(|sample| sample.to_le_bytes());
    fs::write(folder.path().join("sound"), samples.collect::<Vec<_>>()).unwrap();
    let frames = format!("-f rawvideo -pixel_format rgb24 -video_size 34x18 -framerate {rate} -i frames");
    run(folder.path(), &format!("ffmpeg {frames} -f f32le -ar 44100 -ac 2 -i sound {output}"));
    folder
}

fn read(path: &Path, most_frames: usize) -> Result<Footage> {
    Footage::read(path, 24, most_frames, |width, height| Ok([width, height]))
}

#[test]
#[ignore = "needs ffmpeg"]
fn a_lossless_clip_comes_back_bit_for_bit() {
    for output in [LOSSLESS, "-c:v png -c:a pcm_s16le clip.mkv"] {
        let folder = film("24", output);
        for (most, count, samples) in [(23, 23, 42262), (30, 30, 55125), (100, 30, 88200)] {
            let expected = Footage { frames: (0..count).map(frame).collect(), sound: Some(tones(44100, samples)) };
            assert!(read(&folder.path().join("clip.mkv"), most).unwrap() == expected, "{output}, {most} frames");
        }
    }
    #[cfg(target_os = "linux")]
    assert_eq!(crate::children(), [""; 0]);
}

#[test]
#[ignore = "needs ffmpeg"]
fn frames_are_repeated_or_dropped_and_resized() {
    let cases = [
        ("30", 24, [0, 1, 3, 4, 5, 6, 8, 9]),
        ("30000/1001", 24, [0, 1, 3, 4, 5, 6, 8, 9]),
        ("48", 15, [0, 2, 4, 6, 8, 10, 12, 14]),
        ("60", 12, [1, 3, 6, 8, 11, 13, 16, 18]),
        ("16", 45, [0, 0, 1, 2, 2, 3, 4, 4]),
        ("10", 72, [0, 0, 1, 1, 1, 2, 2, 3]),
    ];
    for (rate, count, sources) in cases {
        let folder = film(rate, "-an -c:v png clip.mov");
        let footage = Footage::read(&folder.path().join("clip.mov"), 24, 99, |_, _| Ok([20, 12])).unwrap();
        assert_eq!((footage.frames.len(), footage.sound), (count, None), "{rate}");
        assert!(footage.frames[..8] == sources.map(|index| frame(index).resize(20, 12, Filter::Lanczos)), "{rate}");
    }
}

#[test]
#[ignore = "needs ffmpeg"]
fn rotation_and_the_shape_of_pixels_are_honoured() {
    let folder = film("24", "-an -c:v png -vf setsar=2 clip.mov");
    let path = folder.path().join("clip.mov");
    assert_eq!(read(&path, 1).unwrap().frames, [frame(0).resize(68, 18, Filter::Lanczos)]);

    // The matrix that a phone writes when it is held upright: a quarter turn clockwise.
    let mut bytes = fs::read(&path).unwrap();
    let matrix = bytes.windows(4).rposition(|name| name == b"tkhd").unwrap() + 44;
    bytes[matrix..][..20].copy_from_slice([0, 1 << 16, 0, -1 << 16, 0].map(i32::to_be_bytes).as_flattened());
    fs::write(&path, bytes).unwrap();
    let stored = frame(0);
    let turned =
        (0..34).flat_map(|x| (0..18).rev().map(move |y| (x, y))).flat_map(|(x, y)| stored.crop(x, y, 1, 1).pixels);
    let turned = Picture { width: 18, height: 34, pixels: turned.collect() };
    let footage = Footage::read(&path, 24, 1, |width, height| {
        assert_eq!((width, height), (9, 34));
        Ok([18, 34])
    });
    assert_eq!(footage.unwrap().frames, [turned]);
}

#[test]
#[ignore = "needs ffmpeg"]
fn the_colour_matrix_is_honoured() {
    let folder = tempfile::tempdir().unwrap();
    let expected = Picture { width: 32, height: 32, pixels: [200, 40, 90].repeat(32 * 32) };
    expected.write_png(&folder.path().join("flat.png")).unwrap();
    for matrix in ["bt709", "smpte170m"] {
        let convert = format!("-vf scale=out_color_matrix={matrix} -pix_fmt yuv420p -colorspace {matrix}");
        run(folder.path(), &format!("ffmpeg -framerate 24 -i flat.png {convert} -qp 0 {matrix}.mp4"));
        assert_alike(&read(&folder.path().join(format!("{matrix}.mp4")), 9).unwrap().frames[0], &expected, 2, matrix);
    }
}

#[test]
#[cfg(unix)]
#[ignore = "needs ffmpeg"]
fn names_stay_names() {
    let folder = tempfile::tempdir().unwrap();
    if !is_rerun(|command| command.current_dir(folder.path())) {
        return;
    }
    let original = film("24", LOSSLESS);
    for name in ["-i", "-", "12:30.mkv", "concat:a|b", "http:clip.mkv", "pipe:0", "a 'b' \"c\" %d é\n.mkv"] {
        fs::copy(original.path().join("clip.mkv"), name).unwrap();
        assert_eq!(read(Path::new(name), 2).unwrap().frames, [frame(0), frame(1)], "{name}");
        assert_eq!(Sound::read(Path::new(name), 0.5).unwrap(), tones(44100, 22050), "{name}");

        let output = format!("{name}.mp4");
        let mut writer = ClipWriter::create(&clips::settings(Path::new(&output))).unwrap();
        assert_eq!(writer.encoder(), Some(&Encoder::Ffmpeg));
        clips::fill(&mut writer, 2);
        writer.finish().unwrap();
        assert_eq!(read(Path::new(&output), 9).unwrap().frames.len(), 2);
    }
}

#[test]
#[ignore = "needs ffmpeg"]
fn a_playlist_fetches_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    server.set_nonblocking(true).unwrap();
    let path = folder.path().join("list.m3u8");
    let address = server.local_addr().unwrap();
    fs::write(&path, format!("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nhttp://{address}/a.ts\n#EXT-X-ENDLIST\n"))
        .unwrap();
    assert_refused(read(&path, 9), &path, "whitelist");
    assert!(server.accept().is_err());
}

#[test]
#[ignore = "needs ffmpeg"]
fn an_upload_may_name_no_other_file() {
    let folder = film("24", "-c:v mpeg2video -c:a mp2 clip.ts");
    let [clip, upload] = ["clip.ts", "upload"].map(|name| folder.path().join(name));
    assert_eq!(upload::video_size(&clip).unwrap(), [34, 18]);
    upload::check_sound(&clip).unwrap();
    fs::write(&upload, "ffconcat version 1.0\nfile clip.ts\n").unwrap();
    assert!(read(&upload, 2).is_ok(), "a user's own list is followed");
    assert_refused(upload::video_size(&upload), &upload, "playlist");
    assert_refused(upload::check_sound(&upload), &upload, "playlist");
    // Newer versions of ffmpeg do not even recognise this one without its ending, and say so in their own words.
    fs::write(&upload, "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nclip.ts\n#EXT-X-ENDLIST\n").unwrap();
    assert!(upload::video_size(&upload).is_err() && upload::check_sound(&upload).is_err());
}

#[test]
#[ignore = "needs ffmpeg"]
fn what_is_no_video_is_refused() {
    let folder = film("24", LOSSLESS);
    let path = folder.path().join("clip.mkv");
    assert_refused(Footage::read(&path, 24, 9, |_, _| Err("too wide".into())), &path, "too wide");
    assert_refused(Footage::read(&path, 24, 9, |_, _| Ok([0, 4])), &path, "no picture");
    fs::copy(fixture("colour.png"), folder.path().join("cover.png")).unwrap();
    run(
        folder.path(),
        "ffmpeg -i clip.mkv -i cover.png -map 0:a -map 1 -c:v copy -disposition:v attached_pic song.m4a",
    );
    assert_refused(read(&folder.path().join("song.m4a"), 9), "song.m4a", "no video track");
    fs::write(&path, "<html>Not found</html>").unwrap();
    assert_refused(read(&path, 9), &path, "Invalid data");
    #[cfg(target_os = "linux")]
    assert_eq!(crate::children(), [""; 0]);
}

#[test]
#[ignore = "needs ffmpeg"]
fn a_video_that_is_cut_short_is_refused() {
    for (name, output) in [("clip.mkv", LOSSLESS), ("clip.mov", "-c:v png -movflags +faststart clip.mov")] {
        let folder = film("24", output);
        let path = folder.path().join(name);
        let bytes = fs::read(&path).unwrap();
        fs::write(&path, &bytes[..bytes.len() / 2]).unwrap();
        assert_refused(read(&path, 30), &path, "cut short");
    }
}

#[test]
fn without_ffmpeg_the_remedy_is_named() {
    let folder = tempfile::tempdir().unwrap();
    if !is_rerun(|command| command.env("PATH", folder.path())) {
        return;
    }
    let path = folder.path().join("clip.mp4");
    let mut writer = ClipWriter::create(&clips::settings(&path)).unwrap();
    assert!(writer.encoder().unwrap().to_string().starts_with("the built-in encoders, since ffmpeg was not found"));
    clips::fill(&mut writer, 3);
    writer.finish().unwrap();
    assert_refused(read(&path, 9), &path, "install ffmpeg");
    assert_refused(Sound::read(&path, 1.0), &path, "install ffmpeg");
}
