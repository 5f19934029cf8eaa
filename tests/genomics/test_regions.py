"""Region tables as users bring them, and targets that are matched to them by their labels."""

import gzip
import pickle

import numpy as np
import pyarrow as pa
import pytest
from genomics.cohorts import Cohort, text

import ragbag as rb

pandas = pytest.importorskip("pandas")
EXPECTED = [("chr1", 0, 5, "+"), ("chrM", 2, 7, "-")]


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    contigs = {"chr1": "ACGTTGCAAG" * 200, "chrM": "GGGGCCCC"}
    return Cohort(
        tmp_path_factory.mktemp("regions"), contigs, ["1 2 C T 1|0 0|0", "M 1 G T 0|0 0|0"]
    )


@pytest.fixture
def opened(cohort, tmp_path):
    def open_text(content, name="a.bed", *arguments, **options):
        data = content.encode()
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
        return cohort.open(tmp_path / name, *arguments, **options)

    return open_text


@pytest.mark.parametrize(
    "content",
    [
        "1\t0\t5\nchrM\t2\t7\tx\t0\t-\n",
        "\ufeffchr1\t0\t5\r\nMT\t2\t7\tmy gene\t0\t-\r\n\r\n",
        'browser position chr1:1-9\ntrack name="a b"\n# note\n  1 0  5\nM 2 7 x 0 -',
        "chrom\tchromStart\tchromEnd\tstrand\n1\t0\t5\t+\n\t\t\nM\t2\t7\t-\n",
        "strand\tEnd\tChromosome\tgene start\n+\t5\t1\t0\n-\t7\tM\t2\n",
        "# from start to end\n#chrom\tstart\tend\tstrand\n1\t\t0\t5\nM\t2\t7\t-\n",
        '"chr"\t"start"\t"end"\n"1"\t0.0\t5.0\t\t\t\n"M" 2\t7\tx\t0\t"-"\n',
        "1\t0\t5\tx\t0\t*\nM\t2\t7\tgene 0 -\n",
        "1\t0\t5\t+\tA\nM\t2\t7\t-\tB\n",
        "1\t0\t5\tA\t+\nM\t2\t7\tB\t-\n",
        "chr\tstart\tend\tgene_strand\n1\t0\t5\t1\nM\t2\t7\t-1\n",
        "chr\tstart\tend\tgeneStrand\n1\t0\t5\t1\nM\t2\t7\t-1\n",
        "chr\tstart\tend\tsense\tgender\ta\n1\t0\t5\t+\tf\tx\nM\t2\t7\t-\tm\ty\n",
        'chrom,start,end,name,strand\n1,0,5,"a, b",+\nM,2,7,c,-\n',
        "sep=;\nchrom;start;end;strand\n1;0;5;+\nM;2;7;-\n;;;\n",
        '"","seqnames","start","end","width","strand"\n"1","1",1,5,5,"+"\n"2","M",3,7,5,"-"\n',
        "seqnames start end width strand\n1 chr1 1 5 5 +\n2 chrM 3 7 5 -\n",
        "Chromosome/scaffold name\tGene start (bp)\tGene end (bp)\tStrand\n"
        "1\t1\t5\t1\nMT\t3\t7\t-1\n",
        "chr\tstart\tend\tlength\tstrand\n1\t0\t5\t5\t+\nM\t2\t7\t5\t-\n",
        "chr\tstart_1based\tend\tstrand\n1\t1\t5\t+\nM\t3\t7\t-\n",
        "#bin\tname\tchrom\tstrand\ttxStart\ttxEnd\n9\tA\t1\t+\t0\t5\n9\tB\tM\t-\t2\t7\n",
    ],
)
@pytest.mark.parametrize("name", ["a.bed", "a.csv.gz"])
def test_files(opened, name, content):
    assert opened(content, name).metadata["regions"] == EXPECTED


def test_numbers_as_r_and_browsers_write_them(opened):
    ds = opened("1\t1e+03\t1.5e+03\n1\t1,000\t1,500\n")
    assert ds.metadata["regions"] == [("chr1", 1000, 1500, "+")] * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1\t5", "a contig, a start and an end"),
        ("1,0,5", "tabs or spaces"),
        ("1\tfive\t9", "'five'"),
        ("1\t-1\t9", "'-1'"),
        ("1\t1.500\t9000", "'1.500'"),
        ("1\t0\t1.23457e+07", "written out"),
        ("1\t0\t200 000", "'200 000'"),
        ("1\t\t5\t77\t0\t+", "found ''"),
        ("1\t9\t5", "the end must be"),
        ("1\t0\t99999999999", "the end must be"),
        ("1\t0\t5\tx\t0\tminus", "strand"),
        ("1\t0\t5\t-", "column 4 looks like a strand"),
        ("1\t0\t5\treverse\tx", "column 4 looks like a strand"),
        ("1\t0\t5\t-\t0\t.", "column 4 looks like a strand"),
        ("chr2\t0\t5", "no contig 'chr2'"),
        ("chrom\tstart\tend", "'start'"),
    ],
)
def test_malformed_lines(opened, line, message):
    with pytest.raises(rb.Error, match=rf"a\.bed', line 2: .*{message}"):
        opened(f"1\t0\t5\n{line}\n", "a.bed", 5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seqnames,start,end\n1,1,5\n", "usually count positions from 1"),
        ("seqid,source,type,start,end\n1,me,gene,1,5\n", "usually count positions from 1"),
        ("#PeakID\tchr\tstart\tend\tstrand\tscore\np\t1\t1\t5\t+\t0\n", "usually count"),
        ("chr,start,end\n1,3,3\n1,9,9\n", "every start equals its end"),
        ("chr,start,end\n1,1,5\n1,6,10\n1,11,15\n", "one past the end"),
        ("chr,start,end,x\n1,0,5,F\n1,0,5,R\n", "column 4 looks like a strand"),
        ("chr,start,end,direction\n1,0,5,1\n1,0,5,-1\n", "column 4 looks like a strand"),
        ("chr,start,end,is_reverse\n1,0,5,True\n", "column 4 looks like a strand"),
        ('chr,start,end,note,y\n1,0,5,"two\nlines",3\n', "line 2: .*quote is not closed"),
        ("chr,start,end,length\n1,1,5,5\n1,1,9,3\n", "not in every row"),
        ("chr,start,end,width\n1,0,5,6\n", "disagree"),
        ("chr,start,end,a,b\n1,0,5,+,-\n1,0,5,-,+\n", "both look like a strand"),
        ("chr,id,gene_start,peak_start,end\n1,a,0,1,5\n", "not clear which columns"),
        ("chr\tstart\tend\n1\t1\t3\t8\n", "one more column than the header"),
    ],
)
def test_ambiguous_tables(opened, content, message):
    with pytest.raises(rb.Error, match=message):
        opened(content, "a.bed", 5)


COLUMNS = {
    "gene": ["A", "B"],
    "End": [5, 7],
    "Strand": ["+", "-"],
    "Start": [0, 2],
    "Chromosome": ["1", "M"],
}


@pytest.mark.parametrize("library", ["pandas", "indexed", "polars", "arrow"])
def test_frames_and_their_other_columns(cohort, library):
    columns = COLUMNS | {"y": np.float32([0.5, 2]), "region": [3, 4], "hot": [[1, 0], [0, 1]]}
    frame = pa.table(columns)
    if library == "polars":
        frame = pytest.importorskip("polars").from_arrow(frame)
    elif library != "arrow":
        frame = frame.to_pandas().set_index("gene") if library == "indexed" else frame.to_pandas()
    ds = pickle.loads(pickle.dumps(cohort.open(frame)))
    batch = ds[[3, 0]]
    assert ds.metadata["regions"] == EXPECTED
    assert list(batch) == list(ds.schema)
    assert (batch["gene"], batch["y"].tolist(), batch["y"].dtype) == (
        ["B", "A"],
        [2, 0.5],
        np.float32,
    )
    assert (batch["region"].tolist(), batch["region_column"].tolist()) == ([1, 0], [4, 3])
    assert batch["hot"].tolist() == [[0, 1], [1, 0]]


def test_a_frame_needs_headings_that_say_what_is_what(cohort):
    assert cohort.open(pandas.DataFrame([["1", 0, 5]])).metadata["regions"] == EXPECTED[:1]
    with pytest.raises(rb.Error, match="not clear which columns"):
        cohort.open(pandas.DataFrame({"a": ["1"], "b": [0], "c": [5]}))
    with pytest.raises(rb.Error, match=r"regions\[1\]: found 'nan'"):
        cohort.open(pandas.DataFrame({"chr": ["1", "1"], "start": [0, None], "end": [5, 5]}))


def test_summits(opened):
    peaks = "1\t10\t20\tp\t0\t.\t1.5\t-1\t-1\t3\n1\t30\t50\tq\t0\t-\t2.5\t-1\t-1\t17\n"
    for name in ("a.narrowPeak", "a.bed.gz"):
        batch = opened(peaks, name, 6, anchor="summit", coordinates=True, samples="s1")[:]
        assert batch["coordinates"][:, 0, 3].tolist() == [13, 47]
        assert (batch["signalValue"].tolist(), batch["name"]) == ([1.5, 2.5], ["p", "q"])
    macs = "chr\tstart\tend\tlength\tabs_summit\n1\t11\t20\t10\t14\n"
    assert opened(macs, "a.xls", 6, anchor="summit", coordinates=True)[1]["coordinates"][0, 3] == 13
    for content, message in (
        (peaks.replace("\t17", "\t-1"), "region 1 has no"),
        ("1\t0\t5", "needs"),
    ):
        with pytest.raises(rb.Error, match=message):
            opened(content, "a.narrowPeak", 6, anchor="summit")


def test_phenotype_bed(opened, cohort, tmp_path):
    content = "#chr\tstart\tend\tphenotype_id\ts1\t1001\ts0\n"
    content += "1\t0\t1\tA\t1.5\t9\t0.5\nM\t2\t3\tB\t3\t9\tNA\n"
    batch = opened(content, "a.bed.gz", 4)[:]
    assert list(batch) == ["haplotypes", "region", "sample", "target", "phenotype_id"]
    np.testing.assert_array_equal(batch["target"], [0.5, 1.5, np.nan, 3])
    ds = cohort.open([("M", 2, 3), ("1", 0, 1)], samples="s1", targets=tmp_path / "a.bed.gz")
    assert ds[:]["target"].tolist() == [3, 1.5]
    with pytest.raises(rb.Error, match="no column for 's0', 's1'"):
        opened(content.replace("\ts1", "\tS.1").replace("\ts0", "\tS.0"), "a.bed", 4)


def test_numbers_in_another_notation_are_named(opened):
    with pytest.warns(UserWarning, match="line 3: 'y' is read as text, since '2,5'"):
        opened("chr;start;end;y\n1;0;5;1\n1;0;5;2,5\n")
    with pytest.warns(UserWarning), pytest.raises(rb.Error, match=r"'s1' holds .* such as '2,5'"):
        opened("chr;start;end;id;s0;s1\n1;0;5;A;1;2,5\n")
    assert opened("gene\tchr\tstart\tend\nHLA 5\t1\t0\t5\n")[0]["gene"] == "HLA 5"


def test_a_column_is_read_without_any_sequence(opened, monkeypatch):
    ds = opened("chr,start,end,gene_id,distance,s0,1001,s1\n1,0,5,A,7,1,2,3\n", jitter=1)
    monkeypatch.delattr("ragbag.genomics.reading.sequences.SequenceOptions.render")
    assert (ds["distance"].tolist(), ds["target"].tolist()) == ([7, 7], [1, 3])
    assert "1001" not in ds.schema


def test_split_by_a_column(opened):
    ds = opened(
        "1\t0\t5\ttrain\n1\t5\t10\ttest\n1\t10\t15\tvalid\n", jitter=2, reverse_complement=True
    )
    train, held = rb.genomics.split(ds, regions={"name": ["test", "valid"]})
    assert (set(train[:]["name"]), set(held[:]["name"])) == ({"train"}, {"test", "valid"})
    assert text(held[0]["haplotypes"]) == ["GCAAG"] * 2
    with pytest.raises(rb.Error, match="no region's 'name' is 'Test'"):
        rb.genomics.split(ds, regions={"name": "Test"})


VALUES = pandas.DataFrame(
    {"s1": [21, 11, 31], "other": 0, "s0": [20, 10, 30]}, index=["B", "A", "C"]
)


@pytest.mark.parametrize(
    "frame",
    [
        VALUES,
        VALUES.T,
        VALUES.reset_index(),
        pa.Table.from_pandas(VALUES.reset_index()),
        VALUES.iloc[:2].set_axis([1, 0]),
        VALUES.iloc[[1, 0]].reset_index(drop=True),
        VALUES.reset_index(drop=True).assign(chr=["M", "1", "1"], start=[2, 0, 1], end=[7, 5, 5]),
    ],
)
def test_targets_are_matched_on_both_axes(cohort, frame):
    assert cohort.open(pandas.DataFrame(COLUMNS), targets=frame)[:]["target"].tolist() == [
        10,
        11,
        20,
        21,
    ]


@pytest.mark.parametrize(
    ("regions", "frame", "message"),
    [
        (COLUMNS, VALUES.rename(columns=str.upper), "no column for 's0', 's1'"),
        (COLUMNS, pandas.DataFrame([[1, 2], [3, 4]]), "no column for 's0'"),
        (COLUMNS, VALUES.rename(index={"A": "a"}), "none has 'A'"),
        (COLUMNS, VALUES.rename(index={"C": "A"}), "one row for each"),
        (COLUMNS, VALUES.rename(columns={"other": "s0"}), "two columns"),
        (COLUMNS, VALUES.reset_index(drop=True), "3 rows are not numbered"),
        (COLUMNS, VALUES.astype(str), "other than numbers"),
        ({name: COLUMNS[name] for name in list(COLUMNS)[1:]}, VALUES.iloc[:2], "rows are labelled"),
        (pandas.DataFrame(COLUMNS)[::-1], VALUES.iloc[:2].reset_index(drop=True), "same index"),
    ],
)
def test_targets_that_cannot_be_matched(cohort, regions, frame, message):
    with pytest.raises(rb.Error, match=message):
        cohort.open(pandas.DataFrame(regions), targets=frame)


def test_labelled_targets_for_a_reference(cohort):
    targets = {"one": VALUES["s0"], "all": VALUES}
    ds = rb.genomics.open(cohort.fasta, pandas.DataFrame(COLUMNS), targets=targets)
    assert (ds[:]["one"].tolist(), ds[:]["all"].tolist()) == ([10, 20], [[11, 0, 10], [21, 0, 20]])
    assert ds.metadata["targets"] == {"all": ["s1", "other", "s0"]}


def test_whole_numbers_under_a_heading_that_both_have_are_labels(cohort):
    regions = pandas.DataFrame(COLUMNS).assign(entrez=[7157, 672])
    frame = pandas.DataFrame({"entrez": [672, 7157], "s0": [20, 10], "s1": [21, 11]})
    assert cohort.open(regions, targets=frame)["target"].tolist() == [10, 11, 20, 21]
    with pytest.raises(rb.Error, match="does not have each of the regions' values"):
        cohort.open(regions, targets=frame.assign(entrez=[672, 1]))
    named = frame.assign(gene=["A", "B"])  # names count for more than such numbers
    assert cohort.open(regions, targets=named)["target"].tolist() == [20, 21, 10, 11]
    ds = rb.genomics.open(cohort.fasta, regions, targets=regions["entrez"])
    assert ds["target"].tolist() == [7157, 672]


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ([VALUES.loc["A", ["s1", "s0"]]] * 2, "give it as a data frame"),
        (np.ma.masked_equal([[1, 2], [3, 4]], 4), "mask would be lost"),
        ([[1], [2, 3]], "cannot make one array"),
        ([["a", "b"], ["c", "d"]], "must hold numbers"),
        (VALUES[:0], "it has no rows"),
    ],
)
def test_targets_that_are_no_plain_array(cohort, targets, message):
    with pytest.raises(rb.Error, match=f"field 'target': .*{message}"):
        cohort.open(pandas.DataFrame(COLUMNS), targets=targets)
