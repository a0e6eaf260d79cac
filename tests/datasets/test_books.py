import csv
import gzip
import zipfile

import pytest

from torch_spahm.datasets import Book, _files, read_books, read_word_vectors
from torch_spahm.errors import FormatError, InputError

BODY = "A café by the sea.\nThe end of it."
RUSSIAN = "Утром мы вышли к морю, и ветер гнал по воде длинные серые волны до самого берега."
LICENCE = "Anyone may copy this book,\nand give it away." * 200
GLOVE = "the 0.5 -1 2e-1\ncafé 1 2 3\n. . . 7 8 9\n. 4 5 6\nthe 9 9 9\n"
VECTORS = {"the": [0.5, -1, 0.2], "café": [1, 2, 3], ".": [4, 5, 6]}


def write_zip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def assert_vectors(found, expected):
    assert found.keys() == expected.keys()
    for word, vector in expected.items():
        assert found[word] == pytest.approx(vector)


@pytest.mark.parametrize(
    ("start", "end"),
    [
        (
            "*** START OF THE PROJECT GUTENBERG EBOOK X ***",
            "*** END OF THE PROJECT GUTENBERG EBOOK",
        ),
        (
            "***START OF THIS PROJECT GUTENBERG EBOOK A\nLONG NAME***",
            "End of Project Gutenberg's X",
        ),
        ("  *** START OF THE PROJECT GUTENBERG EBOOK X ***", "  *** END OF THE PROJECT GUTENBERG"),
        (
            "*END*THE SMALL PRINT! FOR PUBLIC DOMAIN ETEXTS*END*",
            "End of the Project Gutenberg Etext",
        ),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1", "utf-16"])
def test_headers_and_footers_are_removed(tmp_path, start, end, encoding):
    text = f"Notice\nTitle: By the Sea\n\n{start}\n{BODY}\n{end}\nLicence\n*END THE SMALL PRINT!"
    (tmp_path / "pg7.txt").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_books(tmp_path) == [Book("pg7", "By the Sea", BODY)]


def test_a_folder_of_many_kinds_of_file(tmp_path):
    late_accent = "word " * 20_000 + BODY
    (tmp_path / "more").mkdir()
    (tmp_path / "more/a.TXT").write_bytes(late_accent.encode("latin-1"))
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(BODY.encode()))
    write_zip(tmp_path / "c.zip", {"c/c-0.txt": BODY, "c/cover.png": "x"})
    (tmp_path / "empty.txt").touch()
    for litter in (".hidden.txt", "index.csv", "index.csv.gz"):
        (tmp_path / litter).write_text("not a book")
    (tmp_path / "vectors.txt").write_text("a 1 2\nb 3 4\n")
    found = {book.name: book.text for book in read_books(tmp_path)}
    assert found == {"b": BODY, "c": BODY, "empty": "", "more/a": late_accent}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt.gz", gzip.compress(BODY.encode())[:-9], "a.txt.gz is damaged"),
        ("a.zip", b"PK\x03\x04 cut short", "a.zip is damaged"),
        ("a.txt", bytes(range(256)), "binary data"),
        ("a.pdf", b"", "found no .txt"),
    ],
    ids=["gzip", "zip", "binary", "none"],
)
def test_unusable_books(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_books(tmp_path)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-32"])
def test_letters_beyond_latin_1(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("The œuvre of Šimon".encode(encoding))
    assert read_books(tmp_path)[0].text == "The œuvre of Šimon"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((RUSSIAN, encoding) for encoding in ("utf-8", "utf-16")),
        (f"{LICENCE}It cost £5 à la carte.{LICENCE}", "latin-1"),
        *((text, "cp1252") for text in ("é", "à Paris", "Boötes, 422", "£ 5", "2°.", "Wait … “x”")),
        *((text, "utf-8") for text in ("é", "§ 8", "copies of Project Gutenberg™ works")),
        *(("about 2°.", encoding) for encoding in ("utf-8-sig", "utf-16", "utf-32", "utf-16-be")),
    ],
    ids=lambda value: value[:12],
)
def test_an_encoding_is_found_from_little_evidence(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert read_books(tmp_path)[0].text == text


def test_a_control_code_of_latin_1_spoils_no_letter(tmp_path):
    (tmp_path / "a.txt").write_bytes(f"{LICENCE} Café \x9d{LICENCE}".encode("latin-1"))
    assert read_books(tmp_path)[0].text == f"{LICENCE} Café \ufffd{LICENCE}"


@pytest.mark.parametrize(
    "content",
    [
        RUSSIAN.encode() * 9 + b"\xa9",
        BODY.encode() + BODY.encode("latin-1"),
        ("海のそばの小さな店。\n" * 30).encode("shift_jis"),
        f"{LICENCE}{RUSSIAN}{LICENCE}".encode("cp1251"),
    ],
    ids=["stray byte", "mixed", "japanese", "cyrillic"],
)
def test_text_that_fits_no_encoding_draws_a_warning(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.warns(UserWarning, match=r"a\.txt looks garbled.*Save it as UTF-8"):
        read_books(tmp_path)


@pytest.mark.parametrize("size", range(40, 44))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_sample_of_a_long_file_may_end_within_a_letter(tmp_path, monkeypatch, size, encoding):
    monkeypatch.setattr(_files, "_SAMPLE_BYTES", size if encoding == "utf-8" else 4 * size)
    (tmp_path / "a.txt").write_bytes((text := "Mer 🌊🌊🌊🌊 " * 50 + "Fin").encode(encoding))
    assert read_books(tmp_path)[0].text == text


def test_a_file_that_starts_as_ascii_is_utf_8(tmp_path, monkeypatch):
    monkeypatch.setattr(_files, "_SAMPLE_BYTES", 100)
    (tmp_path / "a.txt").write_bytes((LICENCE + BODY).encode())
    assert read_books(tmp_path)[0].text == LICENCE + BODY


def test_gutenbergs_books_are_read_in_their_recorded_encodings(real_data):
    with (real_data / "gutenberg/books.csv").open(encoding="utf-8") as file:
        encodings = {row["id"]: row["encoding"] for row in csv.DictReader(file)}
    books = read_books(real_data / "gutenberg")
    assert {book.name for book in books} == set(encodings)
    for book in books:
        encoding = encodings[book.name].replace("latin-1", "cp1252")
        with gzip.open(
            real_data / f"gutenberg/{book.name}.txt.gz", "rt", encoding=encoding
        ) as file:
            assert len(book.text) > 10_000
            assert book.text in file.read(), book.name


def test_every_book_in_a_zip_is_read(tmp_path):
    write_zip(tmp_path / "all.zip", {"b.txt": "Short.", "a.txt": BODY, "v.txt": "a 1 2\nb 3 4\n"})
    found = [(book.name, book.text) for book in read_books(tmp_path)]
    assert found == [("all/a", BODY), ("all/b", "Short.")]


def test_a_book_beside_its_archive_does_not_count_twice(tmp_path):
    (tmp_path / "a.txt").write_text("Once.")
    write_zip(tmp_path / "a.zip", {"a.txt": "Once."})
    with pytest.raises(InputError, match=r"book a twice\. Remove or rename a\.zip"):
        read_books(tmp_path)


def test_missing_paths(tmp_path):
    with pytest.raises(InputError, match="Expected a folder of books"):
        read_books(tmp_path / "nowhere")
    with pytest.raises(InputError, match="found a folder"):
        read_word_vectors(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        GLOVE.encode(),
        gzip.compress(GLOVE.encode(), mtime=0),
        GLOVE.encode("latin-1"),
        GLOVE.encode("utf-16"),
        GLOVE.replace("\n", "\r").encode(),
        GLOVE.replace("0.5", "0,5").replace(" ", "\t").encode(),
        GLOVE.replace("é", "e\u0301").encode(),
        ("5 3\n" + GLOVE).replace("\n", " \r\n").encode("utf-8-sig"),
    ],
    ids=["glove", "gzip", "latin-1", "utf-16", "cr", "commas", "accents", "word2vec"],
)
def test_vectors(tmp_path, content):
    (path := tmp_path / "vectors").write_bytes(content)
    assert_vectors(read_word_vectors(path), VECTORS)
    assert_vectors(read_word_vectors(path, {"café", "absent"}), {"café": [1, 2, 3]})


def test_a_word_may_hold_a_space_that_is_not_ascii(tmp_path):
    (path := tmp_path / "vectors").write_bytes("a\u00a0b 1 2\n\u0085 3 4\n".encode())
    assert_vectors(read_word_vectors(path), {"a\u00a0b": [1, 2], "\u0085": [3, 4]})


def test_an_archive_of_several_widths(tmp_path):
    write_zip(path := tmp_path / "glove.zip", {"3d.txt": GLOVE, "2d.txt": "the 1 2\n"})
    with pytest.warns(UserWarning, match="Reading 2d.txt.*3d.txt"):
        assert_vectors(read_word_vectors(path), {"the": [1, 2]})
    assert_vectors(read_word_vectors(path / "3d.txt"), VECTORS)
    with pytest.raises(FormatError, match=r"expected 9d\.txt in it"):
        read_word_vectors(path / "9d.txt")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no word vectors"),
        (b"a 1 2\nb 1\n", "line 2: expected 2 numbers, got 1"),
        (b"a 1 2\nb 1 2 3\n", "line 2: expected 2 numbers, got 3"),
        (b"a 1 2\nb 1 nan\n", "line 2: expected finite"),
        (b"Once upon a time\n", "line 1: expected numbers"),
        (b"3 2\na 1 2\n", "expected 3 vectors, got 1"),
        (b"1 2\na \x00\x00\x80?\x00\x00\x00@\n", "binary word2vec"),
    ],
)
def test_unusable_vectors(tmp_path, content, message):
    (path := tmp_path / "vectors.txt").write_bytes(content)
    with pytest.raises(FormatError, match=message):
        read_word_vectors(path)
