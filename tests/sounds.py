"""Sound and video files, made on the spot."""

import io
import wave

import av
import numpy as np


def tone(rate=16000, seconds=1.0, pitch=440):
    return (0.5 * np.sin(2 * np.pi * pitch * np.arange(int(rate * seconds)) / rate)).astype(np.float32)


def wav_bytes(samples, rate=16000, channels=1):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((channels, 2, rate, 0, "NONE", ""))
        writer.writeframes(np.repeat(np.rint(samples * 32768).astype("<i2"), channels).tobytes())
    return file.getvalue()


def sound_bytes(samples, rate, format, codec):
    file, frame = io.BytesIO(), av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = rate
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def moving_frames(count, width, height):
    y, x = np.mgrid[:height, :width]
    waves = [np.stack([x / 9 + n, y / 7 - n, (x + y) / 23 + n / 3], -1) for n in range(count)]
    return (127 + 100 * np.sin(waves)).astype(np.uint8)


def video_bytes(frames, fps):
    """Lossless, so that the file holds exactly these frames."""
    file = io.BytesIO()
    with av.open(file, "w", format="matroska") as container:
        stream = container.add_stream("ffv1", rate=fps, width=frames.shape[2], height=frames.shape[1], pix_fmt="bgr0")
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()
