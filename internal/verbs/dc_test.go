package verbs

import (
	"fmt"
	"runtime"
	"slices"
	"testing"

	"github.com/ebitengine/purego"

	"github.com/headrace/headrace/internal/testhost"
)

func TestLibmlx5HasEverySymbol(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("needs Linux")
	}
	_, err := purego.Dlopen("libmlx5.so.1", purego.RTLD_NOW|purego.RTLD_LOCAL)
	testhost.Need(t, err == nil, "libmlx5")
	if err := loadDV(); err != nil {
		t.Fatal(err)
	}
}

// No adapter here has DC, so recorders stand in for the functions of its queue pair.
func TestDCChainsAreBuiltInOrder(t *testing.T) {
	dc := &dcInitiator{ex: new(cQPEx), vendor: new(cDVQPEx), handle: new(cOpaque), target: 0x11, key: 0xffeeddcc_00000001}
	var calls []string
	record := func(name string, self uintptr, count int) uintptr {
		return purego.NewCallback(func(first, a, b, c uintptr) uintptr {
			if first != self {
				t.Errorf("%s was called on something else", name)
			}
			if name == "read" || name == "write" {
				name += fmt.Sprintf(" id %d flags %d", dc.ex.id, dc.ex.flags)
			}
			calls = append(calls, fmt.Sprintf("%s %x", name, []uintptr{a, b, c}[:count]))
			return 0
		})
	}
	ex := addressOf(dc.ex)
	dc.ex.start, dc.ex.complete, dc.ex.setSGE = record("start", ex, 0), record("complete", ex, 0), record("sge", ex, 3)
	dc.ex.read, dc.ex.write = record("read", ex, 2), record("write", ex, 2)
	dc.vendor.setAddress = record("aim", addressOf(dc.vendor), 3)

	q, local := &QP{scratch: new(scratch), dc: dc}, &MR{key: Key{Base: 0x1000}, lkey: 5}
	q.Add(&Request{Op: OpWrite, Local: local, LocalOffset: 1, Remote: Key{0x2000, 6}, RemoteOffset: 2, Length: 3})
	q.Add(&Request{Op: OpRead, Local: local, Remote: Key{0x3000, 7}, Length: 4})
	if err := q.Post(9); err != nil {
		t.Fatal(err)
	}
	aim := fmt.Sprintf("aim [%x 11 ffeeddcc00000001]", addressOf(dc.handle))
	want := []string{
		"start []",
		"write id 0 flags 0 [6 2002]", aim, "sge [5 1001 3]",
		"read id 9 flags 2 [7 3000]", aim, "sge [5 1000 4]",
		"complete []",
	}
	if !slices.Equal(calls, want) {
		t.Errorf("got  %q\nwant %q", calls, want)
	}
}
