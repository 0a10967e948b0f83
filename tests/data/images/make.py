"""Draws the images in this folder, and records in pillow.txt what Pillow makes of them. Needs Pillow and NumPy."""

import os
import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps, PngImagePlugin

os.chdir(Path(__file__).parent)
y, x = np.mgrid[:13, :21]
planes = np.stack([20 + 9 * x, 230 - 15 * y, 40 + (x * y * 7) % 160, 12 * x], -1).astype("u1")
rgb = Image.fromarray(planes[..., :3])


def interlaced_png_of_16_bits():
    wide = (planes[..., :3].astype(int) * 256 + 200).astype(">u2")
    passes = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
    rows = b"".join(b"\0" + row.tobytes() for top, left, down, along in passes for row in wide[top::down, left::along])
    chunks = [b"IHDR" + struct.pack(">II5B", 21, 13, 16, 2, 0, 0, 1), b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def effects(image, level):
    """In the order of `Effect`."""
    amount, shift, fill = abs(level), 0.45 * level * image.width, {"resample": 2, "fillcolor": (128, 128, 128)}
    yield from (ImageOps.autocontrast(image), ImageOps.equalize(image), ImageOps.invert(image))
    yield ImageOps.posterize(image, 4 - int(4 * amount))
    yield ImageOps.solarize(image, 256 - int(256 * amount))
    yield image.point(lambda value: value + int(110 * amount) if value < 128 else value)
    for kind in (ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Brightness, ImageEnhance.Sharpness):
        yield kind(image).enhance(1 + 0.9 * level)
    yield image.rotate(30 * level, **fill)
    for b, c, d, f in [(0.3 * level, 0, 0, 0), (0, 0, 0.3 * level, 0), (0, shift, 0, 0), (0, 0, 0, shift)]:
        yield image.transform(image.size, Image.AFFINE, (1, b, c, d, 1, f), **fill)


def digest(image):
    value = 0
    for byte in np.asarray(image).transpose(2, 0, 1).tobytes():
        value = (value * 16777619 + byte) % 2**32
    return value


rgb.save("rgb.png")
rgb.convert("1").save("one_bit.png")
rgb.quantize(16).save("palette.png", transparency=3)
Image.fromarray(planes).save("alpha.png")
Image.fromarray(planes[..., 2:]).save("grey_alpha.png")
Path("interlaced_16.png").write_bytes(interlaced_png_of_16_bits())
rgb.save("progressive.jpg", progressive=True)
rgb.convert("L").save("grey.jpg", optimize=True)
Image.frombytes("CMYK", rgb.size, planes.tobytes()).save("cmyk.jpg", optimize=True)
for orientation in range(2, 9):
    exif = Image.Exif()
    exif.endian = "<>"[orientation % 2]
    exif[0x10F], exif[0x112] = "maker", orientation
    rgb.save(f"turned_{orientation}.{'png' if orientation == 7 else 'jpg'}", exif=exif, optimize=True)

Path("formats").mkdir(exist_ok=True)
alpha, palette = Image.fromarray(planes), rgb.quantize(16)
for name, image, options in [
    ("rgb.bmp", rgb, {}),
    ("alpha.bmp", alpha, {}),
    ("palette.bmp", palette, {}),
    ("one_bit.bmp", rgb.convert("1"), {}),
    ("rgb.ppm", rgb, {}),
    ("grey.pgm", rgb.convert("L"), {}),
    ("interlaced.gif", palette.resize((21, 19)), {"interlace": True, "transparency": 3}),
    ("animated.gif", palette, {"save_all": True, "append_images": [palette.rotate(180)]}),
    ("lzw_turned.tif", rgb, {"compression": "tiff_lzw", "exif": exif}),
    ("alpha.tif", alpha, {}),
    ("palette.tif", palette, {}),
    ("fax.tif", rgb.convert("1"), {"compression": "group4"}),
    ("cmyk.tif", rgb.convert("CMYK"), {}),
    ("lossy_turned.webp", rgb, {"exif": exif}),
    ("alpha.webp", alpha, {"lossless": True, "exact": True}),
    ("animated.webp", rgb, {"save_all": True, "append_images": [rgb.rotate(180)]}),
    ("large_turned.jpg", rgb.resize((203, 131), Image.BICUBIC), {"exif": exif, "optimize": True}),
]:
    image.save(f"formats/{name}", **options)
jpeg = Path("turned_6.jpg").read_bytes()
Path("formats/ends_early.jpg").write_bytes(jpeg[:-40] + jpeg[-2:])
bmp = Path("formats/rgb.bmp").read_bytes() + bytes(2)
Path("formats/padded.bmp").write_bytes(bmp[:34] + struct.pack("<I", len(bmp) - 54) + bmp[38:])
Path("formats/no_end.png").write_bytes(Path("rgb.png").read_bytes()[:-12])
Path("formats/trailer.jpg").write_bytes(jpeg + b"trailer")


def netpbm(kind, most, samples):
    samples = samples.astype(int) * most // 255
    data = " ".join(map(str, samples.flat)).encode() if kind < 4 else samples.astype(">u2" if most > 255 else "u1").data
    return f"P{kind}\n# a comment\n21 13\n{most}\n".encode() + bytes(data)


def tiff(samples, extras):
    """Red, green, blue and extra samples, without compression."""
    tags = {
        256: [21],
        257: [13],
        258: [8],
        262: [2],
        273: [8],
        277: [samples.shape[2]],
        279: [samples.size],
        338: extras,
    }
    table = b"".join(struct.pack("<HHI2H", tag, 3, len(own), *[*own, 0][:2]) for tag, own in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + samples.size) + samples.tobytes() + struct.pack("<H", 8) + table + bytes(4)


rgb.convert("1").save("formats/bits.pbm")
bits = "".join("01"[bit] for bit in (planes[..., 2] % 3 == 0).astype(int).flat)
Path("formats/text.pbm").write_text(f"P1 21 13 {bits}")
Path("formats/text_16.pgm").write_bytes(netpbm(2, 65535, planes[..., 2]))
Path("formats/text_100.ppm").write_bytes(netpbm(3, 100, planes[..., :3]))
Path("formats/wide.pgm").write_bytes(netpbm(5, 65535, planes[..., 2])[:-2] + b"\x10\xf0")
Path("formats/wide_4095.pgm").write_bytes(netpbm(5, 4095, planes[..., 2]))
Path("formats/wide.ppm").write_bytes(netpbm(6, 65535, planes[..., :3]))
Path("formats/multiplied.tif").write_bytes(tiff(planes, [1]))
Path("formats/two_extras.tif").write_bytes(tiff(planes[..., [0, 1, 2, 3, 0]], [2, 0]))
profile, xmp = PngImagePlugin.PngInfo(), PngImagePlugin.PngInfo()
profile.add_text(
    "Raw profile type exif", f"\nexif\n{len(exif.tobytes())}\n{exif.tobytes().hex(chr(10), 9)}\n", zip=True
)
xmp.add_itxt("XML:com.adobe.xmp", "<tiff:Orientation>6</tiff:Orientation>")
rgb.save("formats/profile_turned.png", pnginfo=profile)
rgb.save("formats/xmp_turned.png", pnginfo=xmp)
for ending in ("jpg", "webp"):
    rgb.save(f"formats/xmp_turned.{ending}", xmp=b'<a tiff:Orientation="3"/>', optimize=True)


def to_rgb(image):
    """Pillow would clip 16-bit grey."""
    return (Image.fromarray((np.asarray(image) >> 8).astype("u1")) if image.mode == "I" else image).convert("RGB")


def framed(image, size, resized, mode, name):
    """As transformers' processors resize, and then crop the centre."""
    sides = [resized * side // min(image.size) if mode == "center" else resized for side in image.size]
    left, top = ((side - size) // 2 for side in sides)
    return image.resize(sides, getattr(Image, name.upper())).crop((left, top, left + size, top + size))


FRAMES = [(5, 5, "squash", "bilinear"), (17, 17, "squash", "bicubic"), (21, 21, "squash", "bilinear")]
FRAMES += [(14, 17, "center", "bicubic"), (10, 13, "squash", "bilinear")]

with Path("pillow.txt").open("w") as out:  # file, frame, effect or -1, its level, digest
    for path in sorted([*Path().glob("*.??g"), *Path("formats").iterdir()]):
        upright = to_rgb(ImageOps.exif_transpose(Image.open(path)))
        for frame in FRAMES:
            print(path, *frame, -1, 0, digest(framed(upright, *frame)), file=out)
    for level in (-0.87, 0.52):
        for effect, image in enumerate(effects(rgb.resize((32, 32), Image.BILINEAR), level)):
            print("rgb.png", 32, 32, "squash", "bilinear", effect, level, digest(image), file=out)
