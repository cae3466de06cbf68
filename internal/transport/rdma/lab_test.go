package rdma

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/transport"
)

// The lab has two rails that cannot reach each other: rxe0 and rxe1, on veth0 and
// veth1, and rxe2 and rxe3.

const readWrite = transport.Read | transport.Write

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func needLab(t testing.TB) {
	t.Helper()
	if os.Getenv("RDMA_LAB") != "1" {
		t.Skip("needs Soft-RoCE: run with go test -exec $PWD/scripts/rdma-lab")
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func run(t testing.TB, command ...string) string {
	t.Helper()
	output, err := exec.Command(command[0], command[1:]...).CombinedOutput()
	if err != nil {
		t.Fatalf("%q: %v\n%s", command, err, output)
	}
	return string(output)
}

// on returns a transport whose Close, which fails while anything is left on its
// devices, is checked.
func on(t testing.TB, devices ...string) *Transport {
	needLab(t)
	return tuned(t, DefaultTuning, devices...)
}

func tuned(t testing.TB, tuning Tuning, devices ...string) *Transport {
	tr, err := New(Config{Devices: devices, Tuning: tuning, Timeout: time.Minute})
	must(t, err)
	t.Cleanup(func() { must(t, tr.Close()) })
	return tr
}

// A link is both ends of a lane.
type link struct{ requester, owner *lane }

func together(a, b func()) {
	var wg sync.WaitGroup
	wg.Go(a)
	b()
	wg.Wait()
}

func tryOpen(t testing.TB, requester, owner *Transport) (l link, requesterErr, ownerErr error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer listener.Close()
	dialled, err := net.Dial("tcp", listener.Addr().String())
	must(t, err)
	accepted, err := listener.Accept()
	must(t, err)

	open := func(tr *Transport, conn net.Conn, role transport.Role) (*lane, error) {
		pipe := transport.NewPipe(conn)
		t.Cleanup(func() { pipe.Abort(net.ErrClosed) })
		opened, err := tr.Open(pipe, role)
		if err != nil {
			return nil, err
		}
		t.Cleanup(func() { must(t, opened.Close()) })
		return opened.(*lane), nil
	}
	together(
		func() { l.requester, requesterErr = open(requester, dialled, transport.Requester) },
		func() { l.owner, ownerErr = open(owner, accepted, transport.Owner) })
	return l, requesterErr, ownerErr
}

func open(t testing.TB, requester, owner *Transport) link {
	t.Helper()
	l, requesterErr, ownerErr := tryOpen(t, requester, owner)
	must(t, errors.Join(requesterErr, ownerErr))
	return l
}

func (l link) tryOffer(t testing.TB, view *memory.Region, access transport.Access) (transport.Handle, error) {
	t.Helper()
	must(t, l.owner.Offer(view, access))
	return l.requester.Import()
}

func (l link) offer(t testing.TB, view *memory.Region, access transport.Access) transport.Handle {
	t.Helper()
	h, err := l.tryOffer(t, view, access)
	must(t, err)
	return h
}

// copyAll moves all of local to or from the start of the handle's memory.
func (l link) copyAll(access transport.Access, local *memory.Region, h transport.Handle) error {
	return l.requester.Copy(access, local, whole(local), h, whole(local))
}

// stage sends all of src from the owner into ranges of dst.
func (l link) stage(t testing.TB, src, dst *memory.Region, ranges []memory.Range) {
	t.Helper()
	var from, to memory.Cursor
	from.Start(src, whole(src))
	to.Start(dst, ranges)
	var sendErr, receiveErr error
	together(func() {
		_, sendErr = l.owner.Send(&from)
		sendErr = errors.Join(sendErr, l.owner.pipe.Flush())
	}, func() {
		receiveErr = errors.Join(l.requester.Receive(&to), l.requester.pipe.Flush())
	})
	must(t, errors.Join(sendErr, receiveErr, from.Finish(), to.Finish()))
}

func span(offset, length int64) []memory.Range {
	return []memory.Range{{Offset: offset, Length: length}}
}
func whole(r *memory.Region) []memory.Range { return span(0, r.Size()) }

func keep(t testing.TB, r *memory.Region) *memory.Region {
	t.Cleanup(func() { must(t, r.Close()) })
	return r
}

func zeros(t testing.TB, size int) *memory.Region { return keep(t, memory.Wrap(make([]byte, size))) }

func noise(t testing.TB, size int) *memory.Region {
	r := zeros(t, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size), byte(size >> 8), byte(size >> 16)}).Read(r.Bytes())
	return r
}

func same(t testing.TB, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Fatal("the bytes differ")
	}
}

func wantError(t testing.TB, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}

// oneFile is a memory.FileSet.
type oneFile struct {
	*os.File
	size int64
}

func (f oneFile) Size() int64           { return f.size }
func (f oneFile) Release(memory.Extent) {}
func (f oneFile) Acquire(int64) (memory.Extent, error) {
	return memory.Extent{FD: int(f.Fd()), Size: f.size}, nil
}

func file(t testing.TB, content []byte) (region *memory.Region, path string) {
	f, err := os.CreateTemp(t.TempDir(), "")
	must(t, err)
	t.Cleanup(func() { must(t, f.Close()) })
	_, err = f.Write(content)
	must(t, err)
	return keep(t, memory.OfFiles(oneFile{f, int64(len(content))})), f.Name()
}
