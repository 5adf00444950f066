import io
import struct
import subprocess
import sys
import wave

import av
import numpy as np
import pytest

from encoderq import RequestError
from encoderq.audio import decode, sounds
from encoderq.audio import windows as audio_windows
from encoderq.file_slice import FileSlice
from tests.support.speech import RATE, RIVER, file_of, hiss, silence, spoken, video_of

TONE = np.float32(0.4 * np.sin(2 * np.pi * 440 * np.arange(2 * RATE) / RATE))
WINDOW = 30 * RATE


def decoded(file, most_s=60):
    waves = decode.decode(FileSlice(io.BytesIO(file)), RATE, decode.Accepted(most_s))
    windows = audio_windows.windows(waves, WINDOW)
    return np.concatenate([np.int16([]), *(each for each in windows if each is not None)])


def wav_of(*channels):
    with wave.open(file := io.BytesIO(), "wb") as output:
        output.setparams((len(channels), 2, RATE, 0, "NONE", ""))
        output.writeframes(np.rint(np.stack(channels, axis=1) * 32768).astype("<i2").tobytes())
    return file.getvalue()


@pytest.mark.parametrize(
    "kind",
    [
        ("wav", "pcm_s16le", 8000, "mono"),
        ("wav", "pcm_mulaw", 8000, "mono"),
        ("wav", "pcm_f32le", 96000, "7.1"),
        ("wav", "g722", 16000, "mono"),
        ("wav", "g726", 8000, "mono"),
        ("mp2", "mp2", 44100, "stereo"),
        ("flac", "flac", 44100, "stereo"),
        ("mp3", "libmp3lame", 44100, "stereo"),
        ("ipod", "aac", 48000, "stereo"),
        ("ipod", "alac", 22050, "mono"),
        ("adts", "aac", 32000, "mono"),
        ("ogg", "libopus", 48000, "stereo"),
        ("webm", "libopus", 48000, "mono"),
        ("aiff", "pcm_s24be", 11025, "stereo"),
    ],
    ids=str,
)
def test_every_format_gives_the_same_sound(kind):
    samples = decoded(file_of(TONE, *kind)) / 32768
    assert len(samples) == pytest.approx(len(TONE), abs=0.1 * RATE)
    second = samples[RATE // 2 :][:RATE]
    assert abs(np.fft.rfft(second)).argmax() == 440
    assert second.std() == pytest.approx(TONE.std(), rel=0.05)


def test_a_wav_that_was_streamed_is_read_to_its_end():
    file = bytearray(file_of(TONE))
    for place in (4, file.index(b"data") + 4):
        file[place : place + 4] = b"\xff" * 4
    np.testing.assert_array_equal(decoded(bytes(file)), np.rint(TONE * 32768))


def test_a_wav_whose_header_counts_only_its_first_block_is_read_to_its_end():
    file = wav_of(TONE[:1000])[:44] + wav_of(TONE)[44:]
    np.testing.assert_array_equal(decoded(file), np.rint(TONE * 32768))


ID3 = b"ID3\3\0\0\0\0\1\0" + bytes(128)


@pytest.mark.parametrize(
    ("before", "after"),
    [(ID3, b""), (b"", ID3), (b"", b"TAG" + b"x" * 125), (b"", b"LIST\4\0\0\0INFO")],
    ids=["ID3 before", "ID3 after", "ID3v1", "chunk"],
)
def test_tags_around_a_wav_are_not_heard(before, after):
    np.testing.assert_array_equal(decoded(before + wav_of(TONE) + after), np.rint(TONE * 32768))


@pytest.mark.parametrize(
    ("gains", "mixed"), [((1, -1), 1), ((1, -0.9), 0.95), ((1, 0), 0.5), ((0, 1, -1, 1), 0.75)]
)
def test_channels_do_not_cancel_each_other(gains, mixed):
    samples = decoded(wav_of(*(gain * TONE for gain in gains)))
    np.testing.assert_allclose(samples, mixed * TONE * 32768, atol=1)


@pytest.mark.parametrize(
    ("codec", "gain"), [("pcm_s24le", 1e-4), ("pcm_f32le", 1e-4), ("pcm_f32le", 32768)]
)
def test_what_16_bits_cannot_hold_keeps_its_shape(codec, gain):
    samples = decoded(file_of(gain * TONE, codec=codec))
    assert np.corrcoef(samples, TONE)[0, 1] > 0.999


def test_a_click_past_full_scale_does_not_drown_the_rest():
    samples = decoded(file_of(np.float32([*TONE, 1e6]), codec="pcm_f32le"))
    np.testing.assert_array_equal(samples, [*np.rint(TONE * 32768), 32767])


def test_crackle_in_the_last_of_16_bits_stays_silence():
    crackle = np.concatenate([silence(3), hiss(0.5, 2e-5), silence(3)])
    assert sounds.is_silent(decoded(file_of(crackle, rate=8000)))


def test_a_tag_that_is_not_utf_8_does_no_harm():
    file = file_of(TONE)
    assert b"Lavf" in file
    assert len(decoded(file.replace(b"Lavf", "Café".encode("latin-1")))) == len(TONE)


def test_files_that_were_joined_are_read_whole():
    parts = [file_of(TONE, "adts", "aac", *kind) for kind in ((44100, "stereo"), (16000, "mono"))]
    assert len(decoded(b"".join(parts))) == pytest.approx(2 * len(TONE), abs=0.3 * RATE)


MP3, OPUS = ("mp3", "libmp3lame"), ("ogg", "libopus", 48000)


@pytest.mark.parametrize(
    "kinds",
    [
        [(*MP3, 44100, "stereo")] * 4,
        [(*MP3, 44100, "stereo"), (*MP3, 16000, "mono")] * 2,
        [(*OPUS, "mono"), (*OPUS, "stereo"), (*OPUS, "mono")],
        [("wav", "pcm_s16le", 8000), ("wav", "pcm_s24le", 44100)],
        [("aiff", "pcm_s16be")] * 2,
        [("ipod", "aac")] * 2,
        [("wav", "pcm_s16le"), MP3, ("wav", "pcm_s16le"), ("flac", "flac"), OPUS, MP3],
        [("ipod", "aac"), ("aiff", "pcm_s16be"), ("webm", "libopus", 48000), MP3],
    ],
    ids=["mp3", "unlike mp3", "ogg", "wav", "aiff", "m4a", "mixed", "others mixed"],
)
def test_every_part_of_joined_files_is_heard_and_counts_against_the_limit(kinds):
    cover = b"ID3\3\0\0\0\1\0\0" + np.random.default_rng(0).bytes(1 << 14)
    parts = [(cover if kind[0] == "mp3" else b"") + file_of(TONE, *kind) for kind in kinds]
    np.testing.assert_array_equal(decoded(b"".join(parts)), np.concatenate([*map(decoded, parts)]))
    with pytest.raises(RequestError, match="longer than 3 s"):
        decoded(b"".join(parts), most_s=3)


EMPTY_TAG = b"ID3\4\0\0\0\0\0\x10" + bytes(16)


def test_joined_wavs_may_each_have_a_tag_in_front():
    assert len(decoded((EMPTY_TAG + wav_of(TONE)) * 3)) == 3 * len(TONE)


@pytest.mark.parametrize("kind", [MP3, OPUS])
def test_a_recording_may_stop_in_the_headers_of_its_next_track(kind):
    whole = file_of(TONE, *kind)
    for length in range(20, 200, 7):
        assert len(decoded(whole + whole[:length])) == pytest.approx(len(TONE), abs=0.1 * RATE)


def test_segments_of_hls_are_one_part_however_many():
    segment = EMPTY_TAG + file_of(TONE[:4096], "adts", "aac", RATE)
    assert len(decoded(segment * 1100, most_s=600)) == 1100 * len(decoded(segment))


def test_too_many_joined_files_are_refused():
    with pytest.raises(RequestError, match="more than 1000 files"):
        decoded(wav_of(TONE[:10]) * 1001)


@pytest.mark.parametrize("length", [1, WINDOW, WINDOW + 1, 33 * RATE, 100 * RATE])
def test_windows_cover_every_sample_once(length):
    samples = np.int16(hiss(100, 1000)[:length])
    parts = iter(np.array_split(np.float32(samples / 32768), 7))
    windows = [each for each in audio_windows.windows(parts, WINDOW) if each is not None]
    np.testing.assert_array_equal(np.concatenate(windows), samples)
    assert max(map(len, windows)) <= WINDOW
    assert (len(windows) == 1) == (length <= WINDOW)


def test_a_window_ends_in_a_pause():
    samples = np.concatenate([hiss(26, 0.03), silence(0.5), hiss(9, 0.03)])
    assert 26 < len(next(audio_windows.windows(iter([samples]), WINDOW))) / RATE < 26.5


def test_steady_noise_is_silence_and_faint_speech_in_it_is_not():
    room = np.int16(hiss(10, 30))
    assert sounds.is_silent(room)
    assert sounds.is_silent(np.int16(silence(10) + 500))
    assert sounds.is_silent(room * 100)
    hum = np.int16(10_000 * np.sin(2 * np.pi * 50 * np.arange(len(room)) / RATE))
    assert sounds.is_silent(room + hum)
    speech = np.int16(np.resize(np.concatenate([spoken(RIVER), silence(10)]), len(room)) * 500)
    assert not sounds.is_silent(room + hum + speech)
    assert not sounds.is_silent(np.int16(np.concatenate([10_000 * TONE[:6400], silence(10)])))


def _video():
    with av.open(file := io.BytesIO(), "w", "mp4") as output:
        stream = output.add_stream("mpeg4", 1, width=16, height=16)
        output.mux([*stream.encode(av.VideoFrame(16, 16, "yuv420p")), *stream.encode(None)])
    return file.getvalue()


def _with_rate(rate):
    file = file_of(TONE)
    return file[:24] + struct.pack("<II", rate, 2 * rate) + file[32:]


def _big_endian():
    header = "4sI4s4sIHHIIHH4sI"
    _, *fields = struct.unpack_from(f"<{header}", file := wav_of(TONE))
    samples = np.frombuffer(file[44:], "<i2").byteswap().tobytes()
    return struct.pack(f">{header}", b"RIFX", *fields) + samples


def _claiming(packets):
    file = bytearray(file_of(TONE, "ipod", "aac"))
    tables = {b"stsz": (1, packets), b"stts": (1, packets, 1024), b"stsc": (1, 1, packets)}
    for name, numbers in tables.items():
        struct.pack_into(f">{len(numbers)}I", file, file.rindex(name) + 8, *numbers)
    return bytes(file)


def _damaged():
    file = bytearray(file_of(hiss(5, 0.1), "ipod", "aac"))
    file[2000:12000] = b"\x55" * 10_000
    return bytes(file)


@pytest.mark.parametrize(
    ("make", "code", "words"),
    [
        (lambda: b"", "invalid_request", "not a whole file of WAV"),
        (lambda: b"hello" * 100, "invalid_request", "not a whole file of WAV"),
        (lambda: file_of(TONE, "ipod", "aac")[:3000], "invalid_request", "not a whole file"),
        (_video, "invalid_request", "file has none"),
        (_damaged, "invalid_request", "aac is damaged"),
        (lambda: _claiming(20_000_000), "invalid_request", "aac is damaged"),
        (_big_endian, "unsupported", "big-endian WAV"),
        (lambda: wav_of(*[TONE] * 65), "unsupported", "65 channels"),
        (lambda: file_of(TONE, "matroska", "ac3", 48000), "unsupported", "codec is ac3"),
        (lambda: file_of(TONE * np.nan, "wav", "pcm_f32le"), "invalid_request", "NaN"),
        (lambda: _with_rate(1), "unsupported", "1 samples a second"),
        (lambda: file_of(silence(61), "flac", "flac"), "too_large", "longer than 60 s"),
    ],
)
def test_what_cannot_be_read_is_named(make, code, words):
    with pytest.raises(RequestError, match=words) as raised:
        decoded(make())
    assert raised.value.code == code


_PEAK_KB = """
import io, re, sys
from encoderq import errors
from encoderq.audio import decode
from encoderq.file_slice import FileSlice
try:
    list(decode.decode(FileSlice(io.BytesIO(sys.stdin.buffer.read())), 16000, decode.Accepted(60)))
except errors.RequestError:
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_a_header_cannot_claim_much_memory():
    peak_kb = subprocess.check_output([sys.executable, "-c", _PEAK_KB], input=_claiming(20_000_000))
    assert int(peak_kb) < 400_000


def test_a_videos_sound_keeps_its_place_however_late_it_starts():
    file = FileSlice(io.BytesIO(video_of(TONE, "matroska", "ac3", delay_s=700)))
    samples = np.concatenate(list(decode.decode(file, RATE, decode.OWN_FILES)))
    assert (abs(samples) > 0.1).argmax() / RATE == pytest.approx(700, abs=0.05)


def test_high_rates_and_many_channels_count_against_the_limit():
    with pytest.raises(RequestError, match="more samples than"):
        decoded(file_of(silence(1), "flac", "flac", 384000, "7.1"), most_s=2)


@pytest.mark.parametrize(
    "listing",
    [
        "ffconcat version 1.0\nfile 'own.wav'\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nown.wav\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_file_that_the_bytes_name_is_not_read(tmp_path, monkeypatch, listing):
    (tmp_path / "own.wav").write_bytes(file_of(TONE))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RequestError, match="not a whole file"):
        decoded(listing.encode())
