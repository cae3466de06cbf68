package ring

import (
	"bytes"
	"net"
	"reflect"
	"testing"
	"time"

	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/schedule"
)

// FuzzConversation gives a tracker whatever three members say. Each note must survive
// being sent again, and no unit past the total may be granted.
func FuzzConversation(f *testing.F) {
	var seed bytes.Buffer
	e, _ := codec.NewChat(&seed)
	application{"tree", 100, contact{address: "[::1]:9", stream: "relay"}}.encode(e)
	for kind := range schedule.Turn + 1 {
		note{Message: schedule.Message{Kind: kind, Unit: 7, N: 60}}.encode(e)
	}
	assignment([]contact{{3, "host:1", "relay"}}).encode(e)
	_ = e.Flush()
	f.Add(seed.Bytes())

	f.Fuzz(func(t *testing.T, data []byte) {
		_, d := codec.NewChat(bytes.NewBuffer(data))
		a := decodeApplication(d)
		total := min(a.total, 1<<16)
		tracker := schedule.NewTracker(schedule.Unit(total), 0)
		var members [3]schedule.Member
		for i := range members {
			members[i] = schedule.Member{Address: a.address, Assign: func([]*schedule.Member) {}, Tell: func(m schedule.Message) {
				if m.Kind == schedule.Grant && (m.Unit < 0 || int64(m.Unit) >= total) {
					t.Fatalf("unit %d of %d was granted", m.Unit, total)
				}
			}}
			tracker.Join(&members[i])
		}
		for i := 0; ; i++ {
			n := decodeNote(d, a.total)
			if d.Err() != nil {
				return
			}
			e, again := codec.NewChat(new(bytes.Buffer))
			n.encode(e)
			if _ = e.Flush(); !reflect.DeepEqual(decodeNote(again, a.total), n) {
				t.Fatalf("%+v did not survive", n)
			}
			tracker.Hear(&members[i%3], n.Message, time.Duration(i)*time.Second)
			tracker.Tick(time.Duration(i) * time.Second)
		}
	})
}

func TestAMemberOnTheTrackersHostIsReachedThere(t *testing.T) {
	for _, c := range [][3]string{
		{"127.0.0.1:9", "10.0.0.1", "10.0.0.1:9"}, {"[::1]:9", "fd00::1", "[fd00::1]:9"}, {"127.0.0.2:9", "127.0.0.1", "127.0.0.2:9"},
		{"10.0.0.2:9", "10.0.0.1", "10.0.0.2:9"}, {"node:9", "10.0.0.1", "node:9"},
	} {
		if got := seenFromHere(c[0], &net.TCPAddr{IP: net.ParseIP(c[1]), Port: 7400}); got != c[2] {
			t.Errorf("%s behind %s: got %s, want %s", c[0], c[1], got, c[2])
		}
	}
}
