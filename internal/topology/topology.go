// Package topology reads from sysfs which RDMA devices a host has, and how near
// each is to a NUMA node or to another PCI device, such as a GPU.
package topology

import (
	"cmp"
	"fmt"
	"io/fs"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

const devicesDir = "class/infiniband"

// A Host is the file system at /sys.
type Host struct{ fs.FS }

// Devices names the RDMA devices that the kernel has, usable or not.
func (h Host) Devices() (names []string) {
	entries, _ := fs.ReadDir(h.FS, devicesDir) // without the directory there are none
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

// LacksRC reports whether the kernel knows the device as something other than an
// InfiniBand or RoCE adapter: iWARP, usNIC, or EFA's "unspecified".
func (h Host) LacksRC(device string) bool {
	kind := h.read(devicesDir + "/" + device + "/node_type")
	return kind != "" && kind != "1: CA"
}

// A Place is a NUMA node, or a device on the PCI tree.
type Place struct {
	node int      // -1 if unknown
	path []string // from the root complex down
}

var (
	nodePattern = regexp.MustCompile(`^numa:? *(\d{1,4})$`)
	// lspci leaves out the domain, and nvidia-smi gives it eight digits.
	pciPattern = regexp.MustCompile(`^(?:0*([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])$`)
)

// Find looks up numa:N or a PCI address.
func (h Host) Find(text string) (Place, error) {
	clean := strings.ToLower(strings.TrimSpace(text))
	if match := nodePattern.FindStringSubmatch(clean); match != nil {
		node, _ := strconv.Atoi(match[1])
		if nodes := h.nodes(); !slices.Contains(nodes, node) {
			return Place{}, fmt.Errorf("this host has no NUMA node %d, only %v", node, nodes)
		}
		return Place{node: node}, nil
	}
	match := pciPattern.FindStringSubmatch(clean)
	if match == nil {
		return Place{}, fmt.Errorf("%q is neither a NUMA node, as numa:0, nor a PCI address, as 0000:1b:00.0", text)
	}
	address := cmp.Or(match[1], "0000") + ":" + match[2]
	place := h.place("bus/pci/devices/"+address, "numa_node")
	if place.path == nil {
		return Place{}, fmt.Errorf("this host has no PCI device %s", address)
	}
	return place, nil
}

// Nearest returns those of the devices that are nearest to a place: those that
// share the most of the PCI tree with it, and of these the nearest by NUMA.
func (h Host) Nearest(to Place, devices []string) (nearest []string) {
	var best []int
	for _, device := range devices {
		at := h.place(devicesDir+"/"+device, "device/numa_node")
		shared := 0
		for shared < min(len(at.path), len(to.path)) && at.path[shared] == to.path[shared] {
			shared++
		}
		rank := []int{-shared, h.distance(to.node, at.node)}
		if order := slices.Compare(rank, best); best == nil || order < 0 {
			best, nearest = rank, []string{device}
		} else if order == 0 {
			nearest = append(nearest, device)
		}
	}
	return nearest
}

// place follows one of sysfs's links into the tree of devices.
func (h Host) place(link, nodeFile string) Place {
	place := Place{node: -1}
	if node, err := strconv.Atoi(h.read(link + "/" + nodeFile)); err == nil {
		place.node = node
	}
	target, _ := fs.ReadLink(h.FS, link)
	if _, below, ok := strings.Cut(target, "/pci"); ok {
		place.path = strings.Split(below, "/")
	}
	return place
}

func (h Host) distance(from, to int) int {
	row := strings.Fields(h.read(fmt.Sprintf("devices/system/node/node%d/distance", from)))
	if column := slices.Index(h.nodes(), to); column >= 0 && column < len(row) {
		if distance, err := strconv.Atoi(row[column]); err == nil {
			return distance
		}
	}
	return math.MaxInt
}

// nodes returns the NUMA nodes in order. Their numbers may have gaps.
func (h Host) nodes() (nodes []int) {
	entries, _ := fs.ReadDir(h.FS, "devices/system/node")
	for _, entry := range entries {
		if node, err := strconv.Atoi(strings.TrimPrefix(entry.Name(), "node")); err == nil {
			nodes = append(nodes, node)
		}
	}
	slices.Sort(nodes)
	return nodes
}

// read returns an attribute, or "" if it is missing.
func (h Host) read(name string) string {
	text, _ := fs.ReadFile(h.FS, name)
	return strings.TrimSpace(string(text))
}
