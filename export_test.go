package headrace_test

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace"
)

func TestTable(t *testing.T) {
	locations := []headrace.Location{headrace.Host, headrace.File, headrace.GPU}
	for _, transport := range []headrace.Transport{headrace.Auto, headrace.SharedMemory, headrace.RDMA, headrace.TCP, 99} {
		for _, local := range locations {
			for _, remote := range locations {
				_, err := headrace.Supports(transport, local, remote)
				unsupported, refused := errors.AsType[*headrace.UnsupportedError](err)
				if want := transport == 99; refused != want {
					t.Errorf("%v from %v to %v: %v", transport, local, remote, err)
				} else if refused && (unsupported.Reason == "" || unsupported.Local != local || unsupported.Remote != remote) {
					t.Errorf("%v from %v to %v: %+v", transport, local, remote, unsupported)
				}
			}
		}
	}
}

func TestWrongCallsChangeNothing(t *testing.T) {
	engine, other := newEngine(t, headrace.Config{Listen: loopback}), newEngine(t, headrace.Config{})
	region, foreign := must(engine.Alloc(100))(t), must(other.Alloc(100))(t)
	for _, config := range []headrace.ExportConfig{
		{}, {Rights: 4}, {Rights: headrace.Read, Offset: 101}, {Rights: headrace.Read, Offset: -1},
		{Rights: headrace.Read, Offset: 1, Length: 100}, {Rights: headrace.Read, Length: -1}, {Rights: headrace.Read, Lifetime: -1},
	} {
		if _, err := region.Export(config); err == nil {
			t.Errorf("%+v was accepted", config)
		}
	}
	export := must(region.Export(headrace.ExportConfig{Rights: headrace.Read | headrace.Write}))(t)
	if export.Update(region, 50, 51) == nil || export.Update(foreign, 0, 0) == nil {
		t.Error("a wrong update was accepted")
	}

	peer := must(other.Connect(t.Context(), engine.Addr()))(t)
	if _, err := peer.Attach(t.Context(), export.Token()[1:]); err == nil {
		t.Error("a token that was cut short was accepted")
	}
	remote := must(peer.Attach(t.Context(), " "+strings.ToLower(export.Token())+"\r\n"))(t)
	for name, op := range map[string]*headrace.Op{
		"another engine's region": remote.StartRead(t.Context(), region, whole(1)),
		"no region":               remote.StartRead(t.Context(), nil, whole(1)),
		"a notifying read":        remote.StartRead(t.Context(), foreign, whole(1), headrace.Notify(nil)),
		"a long notification":     remote.StartWrite(t.Context(), foreign, whole(1), headrace.Notify(make([]byte, headrace.MaxNotification+1))),
		"no such transport":       remote.StartRead(t.Context(), foreign, whole(1), headrace.Via(99)),
	} {
		if _, err := op.Wait(); err == nil {
			t.Errorf("%s was accepted", name)
		}
	}
	must(remote.Read(t.Context(), foreign, whole(100)))(t)

	check(t, engine.Close())
	_, err := engine.Alloc(1)
	wantError(t, err, headrace.ErrClosed)
	_, err = region.Export(headrace.ExportConfig{Rights: headrace.Read})
	wantError(t, err, headrace.ErrClosed)
	wantError(t, export.Update(region, 0, 0), headrace.ErrClosed)
}

func TestFilesThatCannotBeRegions(t *testing.T) {
	engine, dir := newEngine(t, headrace.Config{}), t.TempDir()
	for _, file := range []*os.File{
		must(os.Open(dir))(t),
		must(os.OpenFile(filepath.Join(dir, "log"), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600))(t),
	} {
		if _, err := engine.RegisterFile(file); err == nil {
			t.Errorf("%s was accepted", file.Name())
		}
		check(t, file.Close())
	}
}

// attached exports region, and attaches to it from a new engine.
func attached(t *testing.T, owner *headrace.Engine, region *headrace.Region) (*headrace.Export, *headrace.Remote, *headrace.Region) {
	export := must(region.Export(headrace.ExportConfig{Rights: headrace.Read | headrace.Write}))(t)
	engine := newEngine(t, headrace.Config{})
	remote := must(must(engine.Connect(t.Context(), owner.Addr()))(t).Attach(t.Context(), export.Token()))(t)
	return export, remote, must(engine.Alloc(region.Size()))(t)
}

func TestMappedFileThatShrinksCrashesNobody(t *testing.T) {
	const size = 1 << 20
	file := must(os.Create(filepath.Join(t.TempDir(), "weights")))(t)
	defer file.Close()
	check(t, file.Truncate(size))
	mapped := must(unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))(t)
	t.Cleanup(func() { check(t, unix.Munmap(mapped)) })
	check(t, file.Truncate(0))
	for _, policy := range []headrace.Encryption{headrace.EncryptAuto, headrace.EncryptAlways} {
		owner := newEngine(t, headrace.Config{Listen: loopback, Encrypt: policy})
		_, remote, local := attached(t, owner, must(owner.Register(mapped))(t))
		for _, move := range []mover{remote.Read, remote.Write} {
			for _, via := range []headrace.Transport{headrace.Auto, headrace.TCP} {
				for _, length := range []int64{10, size} {
					if _, err := move(t.Context(), local, whole(length), headrace.Via(via)); err == nil {
						t.Errorf("%d bytes that do not exist moved over %v", length, via)
					}
				}
			}
		}
	}
}

func TestReceiverOfANotificationMayCloseAtOnce(t *testing.T) {
	for range 20 {
		owner := newEngine(t, headrace.Config{Listen: loopback})
		export, remote, local := attached(t, owner, must(owner.Alloc(10))(t))
		op := remote.StartWrite(t.Context(), local, whole(10), headrace.Notify([]byte("last")))
		must(export.Notification(t.Context()))(t)
		check(t, owner.Close())
		must(op.Wait())(t)
	}
}

func TestNotificationsWaitForRoomAndOutliveClose(t *testing.T) {
	const backlog = 1024
	owner := newEngine(t, headrace.Config{Listen: loopback})
	export, remote, local := attached(t, owner, must(owner.Alloc(1))(t))
	for i := range backlog {
		must(remote.Write(t.Context(), local, nil, headrace.Notify([]byte{byte(i)})))(t)
	}
	ctx, cancel := context.WithTimeout(t.Context(), quietPeriod)
	defer cancel()
	_, err := remote.Write(ctx, local, nil, headrace.Notify(nil))
	wantError(t, err, context.DeadlineExceeded)
	check(t, export.Close())
	for i := range backlog {
		wantBytes(t, "in order", must(export.Notification(t.Context()))(t).Message, []byte{byte(i)})
	}
	_, err = export.Notification(t.Context())
	wantError(t, err, headrace.ErrClosed)
}

func TestExample(t *testing.T) {
	const source = "examples/transfer/main.go"
	if lines := strings.Count(string(must(os.ReadFile(source))(t)), "\n"); lines >= 40 {
		t.Errorf("the example has grown to %d lines", lines)
	}
	program := filepath.Join(t.TempDir(), "transfer")
	if output, err := exec.Command("go", "build", "-o", program, source).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	t.Setenv("HEADRACE_KEY", testKey)
	exporter := exec.CommandContext(t.Context(), program)
	printed := must(exporter.StdoutPipe())(t)
	check(t, exporter.Start())
	line := make([]byte, 200)
	line = line[:must(printed.Read(line))(t)]
	if got := string(must(exec.Command(program, strings.Fields(string(line))...).Output())(t)); !strings.HasPrefix(got, "hello from the other process") {
		t.Errorf("the reader printed %q", got)
	}
	check(t, exporter.Wait())
}
