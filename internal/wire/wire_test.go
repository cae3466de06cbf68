package wire

import (
	"bytes"
	"slices"
	"strings"
	"testing"
)

var (
	sampleRanges  = []Range{{0, 1}, {5 << 30, MaxRangeLength}}
	sampleRequest = Request{Op: OpWrite, Count: len(sampleRanges), Generation: 1 << 40, Export: ID{1, 15: 2}}
	sampleStatus  = Status{Code: Storage, Lent: true, Text: "no space"}
	sample        = sampleStatus.Append(AppendRanges(sampleRequest.Append(nil), sampleRanges))
)

func decodeExchange(b []byte) (request Request, ranges []Range, status Status, err error) {
	d := &Decoder{From: bytes.NewReader(b)}
	if request, err = d.Request(); err == nil {
		ranges, _, err = DecodeRanges(d, request.Count, ranges)
	}
	if err == nil {
		status, err = d.Status()
	}
	return request, ranges, status, err
}

func TestRoundTripAndEveryTruncation(t *testing.T) {
	request, ranges, status, err := decodeExchange(sample)
	if err != nil || request != sampleRequest || !slices.Equal(ranges, sampleRanges) || status != sampleStatus {
		t.Fatalf("got %+v, %v, %+v, %v", request, ranges, status, err)
	}
	for n := range sample {
		if _, _, _, err := decodeExchange(sample[:n]); err == nil {
			t.Errorf("the first %d bytes were accepted", n)
		}
	}
}

func TestLimits(t *testing.T) {
	read := Request{Op: OpRead, Count: 1}.Append(nil)
	for cause, b := range map[string][]byte{
		"unknown operation": Request{Op: 99}.Append(nil),
		"count of 4097":     Request{Op: OpRead, Count: MaxRanges + 1}.Append(nil),
		"count of 5000":     Request{Op: OpNotify, Count: 5000}.Append(nil),
		"count of 1":        Request{Op: OpCheck, Count: 1}.Append(nil),
		"of 0 bytes":        AppendRanges(slices.Clone(read), []Range{{0, 0}}),
		"at -1":             AppendRanges(slices.Clone(read), []Range{{-1, 1}}),
		"of 1073741825":     AppendRanges(slices.Clone(read), []Range{{0, MaxRangeLength + 1}}),
	} {
		if _, _, _, err := decodeExchange(b); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want the cause %q", err, cause)
		}
	}
	if err := ReadMessage(strings.NewReader("\xff\xff\xff\x7f"), new(Call)); err == nil || !strings.Contains(err.Error(), "limit") {
		t.Errorf("a huge message gave %v", err)
	}
}

func FuzzLane(f *testing.F) {
	f.Add(sample)
	f.Fuzz(func(t *testing.T, b []byte) {
		request, ranges, status, err := decodeExchange(b)
		if err != nil {
			return
		}
		request2, ranges2, status2, err := decodeExchange(status.Append(AppendRanges(request.Append(nil), ranges)))
		if err != nil || request2 != request || !slices.Equal(ranges2, ranges) || status2 != status {
			t.Fatalf("%+v, %v, %+v did not survive a round trip: %v", request, ranges, status, err)
		}
	})
}

func FuzzMessage(f *testing.F) {
	var seed bytes.Buffer
	if err := WriteMessage(&seed, Call{Lane: &LaneCall{Transport: "tcp"}, Fence: []ID{{1}}}); err != nil {
		f.Fatal(err)
	}
	f.Add(seed.Bytes())
	f.Fuzz(func(t *testing.T, b []byte) {
		const next = "the next message"
		r := bytes.NewReader(b)
		if ReadMessage(r, new(Call)) != nil {
			return
		}
		r = bytes.NewReader(append(slices.Clone(b[:len(b)-r.Len()]), next...))
		if err := ReadMessage(r, new(Call)); err != nil || r.Len() != len(next) {
			t.Fatalf("%d bytes were left after the message: %v", r.Len(), err)
		}
	})
}
