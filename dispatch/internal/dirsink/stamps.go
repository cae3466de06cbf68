package dirsink

import (
	"maps"
	"os"
	"path"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// stampsFile, in the state directory, says how the files of a store looked when
// they were last verified. It only saves work, so it is not synced.
const stampsFile = "stamps"

var stampsFormat = codec.Format{Name: "headrace stamps", Version: 1}

// A stamp differs after any write but one through a mapping. It has no device,
// whose number differs between the clients of a shared file system.
type stamp struct {
	inode             uint64
	size              int64
	modified, changed manifest.Time
}

func newStamp(info *fsys.Info) stamp {
	return stamp{info.Number, info.Size, info.ModTime, info.ChangeTime}
}

// stampOf returns the zero stamp for what is not a regular file.
func stampOf(dest string, store *Store, name string) stamp {
	info, err := fsys.StatPath(path.Join(dest, store.Dir, name))
	if err != nil || !info.IsRegular() {
		return stamp{}
	}
	return newStamp(&info)
}

// isSettled reports whether a write from now on would change the stamp.
func (s stamp) isSettled() bool {
	return time.Since(time.Unix(s.changed.Sec, s.changed.Nsec)) > fsys.Tick(s.changed)
}

// IsUntouched reports whether the store in dest has all its files, and each looks
// as it did when a pull verified it. It reads none of them, and takes no lock.
func (s *Store) IsUntouched(dest string) bool {
	stamps := readStamps(dest)
	for _, name := range s.Names {
		if known, ok := stamps[name]; name != "" && (!ok || known != stampOf(dest, s, name)) {
			return false
		}
	}
	return true
}

// readStamps finds none in a file that is missing or not understood.
func readStamps(dest string) map[string]stamp {
	stamps := map[string]stamp{}
	file, err := os.Open(path.Join(dest, manifest.StateDir, stampsFile))
	if err != nil {
		return stamps
	}
	defer file.Close()
	d, err := stampsFormat.Open(file)
	if err != nil {
		return stamps
	}
	for left := d.Bits(); left > 0 && d.Err() == nil; left-- {
		name := d.Text("the length of a name", manifest.MaxName)
		stamps[name] = stamp{d.Bits(), d.Int(), manifest.Time{Sec: d.Int(), Nsec: d.Int()}, manifest.Time{Sec: d.Int(), Nsec: d.Int()}}
	}
	if d.Err() != nil {
		clear(stamps)
	}
	return stamps
}

// noteStamps follows a commit. It leaves out a file that may have been written
// since it was verified: a write would have changed the stamp of one that was kept,
// and the time that the sink gave one that is new.
func (s *Sink) noteStamps() {
	dest, state := s.home.path, s.home.state
	stamps := readStamps(dest)
	maps.DeleteFunc(stamps, func(name string, known stamp) bool { return known != stampOf(dest, s.store, name) })
	for i := int32(1); i < s.table.len(); i++ {
		if entry, name := s.table.entry(i), s.store.Names[i]; !entry.IsDir {
			now := stampOf(dest, s.store, name)
			if now != (stamp{}) && (s.isKept(i) && now == s.surveyed[i] || !s.isKept(i) && now.modified == entry.ModTime) {
				stamps[name] = now
			}
		}
	}
	const next = stampsFile + ".next"
	fd, err := fsys.Open(state, next, unix.O_WRONLY|unix.O_CREAT|unix.O_TRUNC, 0o666)
	if err != nil {
		return
	}
	file := os.NewFile(uintptr(fd), next)
	err = stampsFormat.Write(file, func(e codec.Encoder) {
		e.Uint(int64(len(stamps)))
		for name, known := range stamps {
			e.Text(name)
			e.Bits(known.inode)
			for _, number := range [...]int64{known.size, known.modified.Sec, known.modified.Nsec, known.changed.Sec, known.changed.Nsec} {
				e.Int(number)
			}
		}
	})
	if file.Close() == nil && err == nil {
		_ = fsys.Rename(state, next, state, stampsFile)
	}
}
