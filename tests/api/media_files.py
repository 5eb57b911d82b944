"""Media with true headers and nothing to see or hear. Equal arguments give equal files."""

import base64
import io
import struct
import wave


def data_url(data, media_type=""):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def png(width, height, tag=0):
    header = b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + bytes(64) + str(tag).encode()


def jpeg(width, height, num_segments=2, segment_bytes=60_000):
    """As from a camera, with the size behind long notes."""
    segment = b"\xff\xe2" + struct.pack(">H", segment_bytes + 2) + bytes(segment_bytes)
    frame = b"\xff\xc0" + struct.pack(">HBHHB", 11, 8, height, width, 1) + bytes(3)
    return b"\xff\xd8" + segment * num_segments + frame + b"\xff\xda\0\2" + bytes(64)


def wav(seconds):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 1, 1000, 0, "NONE", ""))
        sound.writeframes(bytes(int(seconds * 1000)))
    return file.getvalue()


def mp4(seconds, width, height, tag=0):
    """With a track of sound first, and its header after the frames."""

    def box(name, *contents):
        return struct.pack(">I", 8 + sum(map(len, contents))) + name + b"".join(contents)

    def track(*size):
        return box(b"trak", box(b"tkhd", bytes(76), struct.pack(">H2xH2x", *size)))

    header = box(b"mvhd", struct.pack(">12xII80x", 1000, int(seconds * 1000)))
    frames = box(b"mdat", bytes(5000), str(tag).encode())
    return box(b"ftyp", b"isom") + frames + box(b"moov", header, track(0, 0), track(width, height))


def picture(width, height, tag=0, **fields):
    return {"type": "image_url", "image_url": {"url": data_url(png(width, height, tag))}, **fields}


def film(data):
    return {"type": "video_url", "video_url": {"url": data_url(data, "video/mp4")}}


def sound(data):
    encoded = base64.b64encode(data).decode()
    return {"type": "input_audio", "input_audio": {"data": encoded, "format": "wav"}}
