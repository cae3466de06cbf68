package safetensors_test

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"testing"

	"github.com/headrace/headrace/safetensors"
)

func file(header string, dataSize int) []byte {
	return append(append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...), make([]byte, dataSize)...)
}

func read(file []byte) (*safetensors.Header, error) {
	return safetensors.ReadHeader(bytes.NewReader(file), int64(len(file)))
}

func entry(dtype, shape, offsets string) string {
	return fmt.Sprintf(`{"dtype":%q,"shape":[%s],"data_offsets":[%s]}`, dtype, shape, offsets)
}

func one(dtype, shape, offsets string) string { return `{"a":` + entry(dtype, shape, offsets) + `}` }

func withField(field string) string {
	return `{"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1],` + field + `}}`
}

var (
	first, second = entry("U8", "1", "0,1"), entry("U8", "1", "1,2")
	empty         = entry("U8", "0", "0,0")
)

// headerCases have the words of their refusal, or none if they are valid.
var headerCases = []struct {
	file    []byte
	refusal string
}{
	{file(`{}`, 0), ""},
	{file(" \n{\t}\r  ", 0), ""},
	{file(one("F64", "", "0,8"), 8), ""},
	{file(one("F4", "3,2", "0,3"), 3), ""},
	{file(one("F6_E2M3", "4", "0,3"), 3), ""},
	{file(one("U8", "0,1099511627776,1099511627776", "0,0"), 0), ""},
	{file(`{"b":`+second+`,"a":`+first+`,"":`+empty+`,"z":`+empty+`}`, 2), ""},
	{file(`{"\ud83d\ude00\\ud83d\"":`+first+`}`, 1), ""},
	{file(`{"__metadata__":null}`, 0), ""},
	{file(`{"a":["U8",[1],[0,1]]}`, 1), ""},
	{file(`{"a":[{"U8":null},[1],[0,1]]}`, 1), ""},
	{file(withField(`"more":[{"x":-1.5e3},true,null,"]"]`), 1), ""},
	{file(withField(`"more":`+strings.Repeat("[", 125)+strings.Repeat("]", 125)), 1), ""},

	{nil, "only 0 bytes"},
	{[]byte("1234567"), "only 7 bytes"},
	{[]byte("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"},
	{binary.LittleEndian.AppendUint64(nil, 100_000_001), "over the limit"},
	{binary.LittleEndian.AppendUint64(nil, 1<<63), "over the limit"},
	{file(`{}`, 0)[:9], "ends within its header"},
	{file(``, 0), "not JSON"},
	{file("{}\x00", 0), "not JSON"},
	{file("\ufeff{}", 0), "not JSON"},
	{file(`{}{}`, 0), "not JSON"},
	{file(`[]`, 0), "an object belongs"},
	{file(`null`, 0), "an object belongs"},
	{file("{\"\xff\":"+first+"}", 1), "not UTF-8"},
	{file(`{"\ud83d":`+first+`}`, 1), "surrogate"},
	{file(`{"\ude00\ud83d":`+first+`}`, 1), "surrogate"},
	{file(`{"a":`+first+`,"\u0061":`+first+`}`, 1), "twice"},
	{file(`{"__metadata__":{},"__metadata__":{}}`, 0), "twice"},
	{file(`{"__metadata__":{"k":"1","k":"2"}}`, 0), "twice"},
	{file(withField(`"shape":[1]`), 1), "twice"},
	{file(`{"a":["U8",[1],[0,1],[0,1]]}`, 1), "twice"},
	{file(withField(`"more":1e999`), 1), "out of range"},
	{file(withField(`"more":`+strings.Repeat("[", 126)+strings.Repeat("]", 126)), 1), "nests"},
	{file(`{"__metadata__":{"k":1}}`, 0), "a string belongs"},
	{file(`{"__metadata__":{"k":null}}`, 0), "a string belongs"},
	{file(`{"a":[{"U8":{}},[1],[0,1]]}`, 1), "null belongs"},
	{file(`{"a":null}`, 0), "an object belongs"},
	{file(`{"a":{"DTYPE":"U8","shape":[1],"data_offsets":[0,1]}}`, 1), "no dtype"},
	{file(`{"a":{"dtype":"U8","shape":null,"data_offsets":[0,1]}}`, 1), "an array belongs"},
	{file(one("f32", "1", "0,4"), 4), "unknown dtype"},
	{file(one("U8", "1.0", "0,1"), 1), "whole number"},
	{file(one("U8", "-0", "0,0"), 0), "whole number"},
	{file(one("U8", `"1"`, "0,1"), 1), "whole number"},
	{file(one("U8", "[1]", "0,1"), 1), "whole number"},
	{file(one("U8", "0,9223372036854775808", "0,0"), 0), "whole number"},
	{file(one("U8", "1099511627776,1099511627776,0", "0,0"), 0), "overflows"},
	{file(one("U8", "2305843009213693952", "0,0"), 0), "overflows"},
	{file(one("F4", "3", "0,2"), 2), "12 bits"},
	{file(one("U8", "1", "0,1,1"), 1), "not a pair"},
	{file(one("U8", "1", "1,2"), 2), "starts at 1"},
	{file(`{"a":`+first+`,"b":`+entry("U8", "1", "1,0")+`}`, 1), "from 1 to 0"},
	{file(`{"a":`+first+`,"b":`+first+`}`, 1), "starts at 0"},
	{file(one("U16", "1", "0,1"), 1), "take 2 bytes"},
	{file(one("U8", "2", "0,2"), 1), "cut short"},
	{file(one("U8", "2", "0,2"), 3), "1 bytes after"},
}

func TestHeadersAreTakenOrRefused(t *testing.T) {
	for _, c := range headerCases {
		_, err := read(c.file)
		if (err == nil) != (c.refusal == "") || err != nil && (!errors.Is(err, safetensors.ErrFormat) || !strings.Contains(err.Error(), c.refusal)) {
			t.Errorf("%q: got error %v, want %q", c.file, err, c.refusal)
		}
	}
}

func TestHeaderGivesOffsetsInTheFile(t *testing.T) {
	text := `{"b\n":` + entry("BF16", "2,3", "4,16") + `,"__metadata__":{"k":"é"},"a":` + entry("F32", "", "0,4") + `}`
	got, err := read(file(text, 16))
	start := int64(8 + len(text))
	wanted := &safetensors.Header{Metadata: map[string]string{"k": "é"}, Entries: []safetensors.Entry{
		{Tensor: safetensors.Tensor{Name: "a", DType: "F32", Shape: []int64{}}, Begin: start, End: start + 4},
		{Tensor: safetensors.Tensor{Name: "b\n", DType: "BF16", Shape: []int64{2, 3}}, Begin: start + 4, End: start + 16},
	}}
	if err != nil || !reflect.DeepEqual(got, wanted) {
		t.Fatalf("got %+v and %v, want %+v", got, err, wanted)
	}
}

// FuzzHeader wants a header that is taken to fill its file, and to have the names
// that encoding/json finds.
func FuzzHeader(f *testing.F) {
	for _, c := range headerCases {
		if h, err := read(c.file); err == nil && len(h.Entries) > 0 {
			f.Add(c.file[8:h.Entries[0].Begin], uint8(int64(len(c.file))-h.Entries[0].Begin))
		} else {
			f.Add(c.file[min(8, len(c.file)):], uint8(0))
		}
	}
	f.Fuzz(func(t *testing.T, text []byte, dataSize uint8) {
		whole := file(string(text), int(dataSize))
		h, err := read(whole)
		if err != nil {
			return
		}
		var members map[string]json.RawMessage
		if err := json.Unmarshal(text, &members); err != nil {
			t.Fatal(err)
		}
		delete(members, "__metadata__")
		end := int64(8 + len(text))
		for _, e := range h.Entries {
			if size, err := e.Size(); err != nil || e.Begin != end || e.End != end+size || members[e.Name] == nil {
				t.Fatalf("%+v follows %d", e, end)
			}
			end = e.End
		}
		if end != int64(len(whole)) || len(members) != len(h.Entries) {
			t.Fatalf("%d tensors of %d end at %d of %d", len(h.Entries), len(members), end, len(whole))
		}
	})
}
